"""Times three models in float32 on the CPU device, against eager and ONNX Runtime with the same threads.

It needs torchvision, onnx and onnxruntime, and downloads SmolLM2-135M-Instruct.
"""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import stock_models
import torch

import ingot

Contenders = dict[str, Callable[[], Any]]
_PROMPT, _NEW_TOKENS = 32, 32


def _onnx_runtime(model: torch.nn.Module, inputs: tuple[torch.Tensor, ...], path: Path) -> Callable[[], Any]:
    import onnxruntime

    torch.onnx.export(model, inputs, path, dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feed = {given.name: x.contiguous().numpy() for given, x in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: torch.from_numpy(session.run(None, feed)[0])


def _contenders(model: torch.nn.Module, inputs: tuple[torch.Tensor, ...], folder: Path) -> Contenders:
    ingot.export(model.eval(), inputs, folder / "model.ingot", targets=["cpu"])
    package = ingot.load(folder / "model.ingot", "cpu")
    peers = {"eager": lambda: model(*inputs), "ONNX Runtime": _onnx_runtime(model, inputs, folder / "model.onnx")}
    return {"Ingot": lambda: package(*inputs)} | peers


def encoder(folder: Path) -> Contenders:
    inputs = torch.randint(30_000, (1, 128)), torch.ones(1, 128, dtype=torch.long)
    return _contenders(stock_models.Encoder(), inputs, folder)


def resnet(folder: Path) -> Contenders:
    image = torch.randn(1, 3, 224, 224).to(memory_format=torch.channels_last)
    return _contenders(stock_models.resnet50(), (image,), folder)


def smollm2(folder: Path) -> Contenders:
    """Greedy tokens after a prompt whose keys and values are in the cache."""
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
    ingot.lm.export(model, folder / "model.ingot", max_length=1024, targets=["cpu"])
    package, prompt = ingot.lm.load(folder / "model.ingot", "cpu"), torch.randint(1000, 30_000, (1, _PROMPT))
    cache = model(prompt[:, :-1]).past_key_values

    def eager() -> torch.Tensor:
        cache.crop(_PROMPT - 1)
        tokens = [prompt[:, -1:]]
        for _ in range(_NEW_TOKENS):
            tokens.append(model(tokens[-1], past_key_values=cache).logits.argmax(-1))
        return torch.cat(tokens[1:], 1)

    def ours() -> torch.Tensor:
        return torch.tensor(package.generate(prompt.tolist(), _NEW_TOKENS, temperature=0, stop_tokens=[]))

    return {"Ingot": ours, "eager": eager}


MODELS = {"encoder": encoder, "resnet": resnet, "smollm2": smollm2}


def milliseconds(contenders: Contenders, rounds: int) -> dict[str, float]:
    """The contenders take turns of three calls, after a pause in which the last one's threads stop spinning."""
    expected, times = contenders["eager"](), {name: list[float]() for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            time.sleep(0.2)
            torch.testing.assert_close(run(), expected, rtol=0, atol=1e-5 * float(expected.abs().max()))
            for _ in range(3):
                began = time.perf_counter()
                run()
                times[name].append(1e3 * (time.perf_counter() - began))
    return {name: statistics.median(found) for name, found in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=f"some of {', '.join(MODELS)}")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    os.environ["INGOT_NUM_THREADS"] = str(options.threads)
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    for name in options.models:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            found = milliseconds(MODELS[name](Path(folder)), options.rounds)
        ratio = min(value for who, value in found.items() if who != "Ingot") / found["Ingot"]
        figures = ", ".join(f"{who} {value:.1f} ms" for who, value in found.items())
        print(f"{name}, {options.threads} threads: {figures}; best peer ÷ Ingot: {ratio:.2f}", flush=True)


if __name__ == "__main__":
    main()
