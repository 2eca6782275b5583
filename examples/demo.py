"""Exports a ranker, runs it with the C++ command, and prints its agreement with PyTorch and its latency."""

import shutil
import subprocess
import sys
from pathlib import Path

import ranker
import torch
from safetensors.torch import load_file, save_file

import ingot

TOLERANCE = 0.03


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    folder = Path(__file__).resolve().parent.parent / "build" / "demo"
    folder.mkdir(parents=True, exist_ok=True)
    package, inputs, outputs = (str(folder / name) for name in ("ranker.ingot", "in.safetensors", "out.safetensors"))
    command = shutil.which("ingot", path=str(Path(sys.executable).parent)) or "ingot"

    torch.manual_seed(0)
    config = ranker.Config(rows=10_000)
    model = ranker.Ranker(config).to(device, torch.bfloat16).eval()
    print(f"Exporting the ranker on the {device} device, with an example of batch 32.", flush=True)
    example = ranker.request(config, 32, torch.bfloat16, device)
    print(ingot.export(model, example, package, ranker.dynamic_shapes(config)))

    print("\nRunning it at batch 17 with the C++ command.", flush=True)
    dense, ids, offsets = ranker.request(config, 17, torch.bfloat16, device)
    save_file({"dense": dense, "ids": ids, "offsets": offsets}, inputs)
    subprocess.run([command, "run", package, "--inputs", inputs, "--outputs", outputs], check=True)
    with torch.no_grad():
        expected = ranker.reference(model, config)(dense.float(), ids, offsets).cpu()
    error = float((load_file(outputs)["output0"].float() - expected).norm() / expected.norm())
    print(f"Relative error of the bf16 package against PyTorch in fp32: {error:.2g}", flush=True)
    if not error < TOLERANCE:
        sys.exit(f"That is above the {TOLERANCE} that rounding explains.")
    subprocess.run([command, "bench", package, "--inputs", inputs], check=True)


if __name__ == "__main__":
    main()
