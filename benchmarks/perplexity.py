"""A language model's perplexity on a text with each `quantize=`, from the logits of the package's own decode steps."""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

import ingot

_KINDS = ("none", "int8", "fp8", "int4")


def perplexity(windows: torch.Tensor, logits: torch.Tensor) -> float:
    """Of each window's tokens but the first. `logits` has one position fewer than a window."""
    return float(torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten()).exp())


def _step_by_step(logits: Callable[[torch.Tensor], object], windows: torch.Tensor) -> torch.Tensor:
    return torch.stack([torch.as_tensor(logits(windows[:, :end])) for end in range(1, windows.shape[1])], 1)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file, whose first tokens are used")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--windows", type=int, default=16, help="how many runs of tokens, each with no context")
    parser.add_argument("--length", type=int, default=128, help="the tokens in each")
    parser.add_argument("--quantize", nargs="+", choices=_KINDS, default=_KINDS)
    options = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer.encode(options.text.read_text("utf-8"), verbose=False)
    if len(tokens) < (count := options.windows * options.length):
        parser.error(f"expected a text of {count} tokens or more, got one of {len(tokens)}")
    windows = torch.tensor(tokens[:count]).view(options.windows, options.length)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    expected = model(windows[:, :-1]).logits
    print("| Weights | MB | Perplexity | Same likeliest token as `transformers` |\n|---|--:|--:|--:|")
    print(f"| float32, in `transformers` | | {perplexity(windows, expected):.2f} | |", flush=True)
    for kind in options.quantize:
        with tempfile.TemporaryDirectory() as folder:
            path, quantize = Path(folder) / "m.ingot", None if kind == "none" else kind
            ingot.lm.export(model, path, options.length, options.windows, quantize=quantize, tune=False)
            lm = ingot.lm.load(path)
        logits = _step_by_step(lm.logits, windows)
        same = (logits.argmax(2) == expected.argmax(2)).float().mean()
        megabytes = lm.stats()["weight_bytes"] / 1e6
        print(
            f"| {quantize or 'float32'} | {megabytes:.0f} | {perplexity(windows, logits):.2f} | {same:.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
