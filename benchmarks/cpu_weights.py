"""Times a token of SmolLM2-135M-Instruct on the CPU device with each kind of weights. It downloads the model."""

from __future__ import annotations

import statistics
import tempfile
import timeit
from pathlib import Path

import transformers

import ingot.lm

_KINDS = [("float32", None), ("bfloat16", None), ("float32", "int8"), ("float32", "fp8"), ("float32", "int4")]
_PROMPT, _NEW_TOKENS = list(range(1000, 1032)), 32


def milliseconds(dtype: str, quantize: str | None, path: Path) -> float:
    """The prompt is in the cache after the first call. Export has validated the results."""
    model = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=dtype)
    ingot.lm.export(model, path, max_length=1024, targets=["cpu"], quantize=quantize)
    lm = ingot.lm.load(path, "cpu")
    times = timeit.repeat(lambda: lm.generate([_PROMPT], _NEW_TOKENS, temperature=0, stop_tokens=[]), number=1)
    return 1e3 * statistics.median(times[1:]) / _NEW_TOKENS


def main() -> None:
    for dtype, quantize in _KINDS:
        with tempfile.TemporaryDirectory() as folder:
            print(f"{quantize or dtype}: {milliseconds(dtype, quantize, Path(folder, 'm.ingot')):.1f} ms", flush=True)


if __name__ == "__main__":
    main()
