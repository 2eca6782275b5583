"""What an untuned export costs, in seconds of CPU time. It needs no GPU. Run it twice: the first fills the caches.

python benchmarks/export_time.py mlp qwen3 distilbert
python benchmarks/export_time.py --target sm_90 --no-validate decoder encoder 30 100 300
"""

from __future__ import annotations

import argparse
import os
import tempfile
from typing import Any

import torch
import workloads
from torch import nn
from torch.export import Dim

import ingot


def _mlp() -> tuple[nn.Module, Any, Any]:
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64), nn.LayerNorm(64))
    return model, (torch.randn(8, 64),), ({0: Dim("rows", min=1, max=4096)},)


def _qwen3() -> tuple[nn.Module, Any, Any]:
    import transformers

    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 16}
    config = transformers.Qwen3Config(num_attention_heads=4, num_key_value_heads=2, **sizes)
    example = {"input_ids": torch.randint(256, (2, 13)), "use_cache": False}
    axes = {0: Dim("batch", min=2, max=4), 1: Dim("tokens", min=2, max=64)}
    return transformers.Qwen3ForCausalLM(config).bfloat16(), example, {"input_ids": axes, "use_cache": None}


def _distilbert() -> tuple[nn.Module, Any, Any]:
    import transformers

    model = transformers.DistilBertModel(transformers.DistilBertConfig())
    return model, (torch.randint(30_000, (2, 13)),), ({0: Dim("batch", min=1, max=64), 1: Dim("n", min=1, max=512)},)


MODELS = {"mlp": _mlp, "qwen3": _qwen3, "distilbert": _distilbert}


def _build(name: str) -> tuple[nn.Module, Any, Any]:
    if name in MODELS:
        return MODELS[name]()
    narrow = {"layers": int(name), "width": 64, "heads": 1, "hidden": 176} if name.isdigit() else {}
    workload = workloads.WORKLOADS["decoder" if narrow else name]("cpu", **narrow)
    return workload.build(), workload.requests("small")[0], workload.dynamic_shapes


def _cpu_seconds() -> float:
    return sum(os.times()[:4])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = ", ".join((*MODELS, *workloads.WORKLOADS))
    parser.add_argument("models", nargs="+", help=f"of {names}, or a narrow decoder's number of layers; in one process")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--validate", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    for name in options.models:
        torch.manual_seed(0)
        model, example, shapes = _build(name)
        with tempfile.TemporaryDirectory() as folder:
            began = _cpu_seconds()
            report = ingot.export(
                model.eval(),
                example,
                f"{folder}/model.ingot",
                shapes,
                [options.target],
                tune=False,
                validate=options.validate,
            )
            print(f"{name}: {_cpu_seconds() - began:.2f} s of CPU time\n{report}")


if __name__ == "__main__":
    main()
