"""Time and memory of loading plans of 1,000 to 10,000 steps. Each is measured in a new process.

python benchmarks/load_scaling.py [--device cuda] [--steps 1000 10000]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import ingot
from ingot import _core


def write(path, steps, target):
    """A chain of copies, each into a temporary of its own, whose size follows the input's."""
    source = {"kind": "size", "input": 0, "axis": 0}
    vector = {"kind": "tensor", "dtype": "float32", "sizes": [2]}
    variant = {
        "symbols": [{"name": "n", "min": 1, "max": 4096, "source": source}],
        "exprs": [["int", 0], ["int", 1], ["symbol", 0], ["int", 4], ["mul", 2, 3]],
        "inputs": [vector | {"strides": [1]}],
        "outputs": [vector],
        "buffers": [
            {"kind": "input", "index": 0},
            *[{"kind": "temp", "bytes": 4}] * (steps - 1),
            {"kind": "output", "index": 0},
        ],
        "steps": [
            {
                "op": "copy",
                "name": f"copy_{i}",
                "source": f"model.py:{i}",
                "bytes": 4,
                "operands": [{"buffer": i, "offset": 0, "access": "r"}, {"buffer": i + 1, "offset": 0, "access": "w"}],
            }
            for i in range(steps)
        ],
        "result": 0,
    }
    signature = {"parameters": [{"name": "x", "kind": "either", "tree": 0, "required": True}]}
    entry = {"name": "forward", "inputs": ["x"], "signature": signature, "variants": [variant]}
    documents = {
        "manifest": {"targets": [target], "weights": []},
        f"plan/{target}": {"target": target, "kernels": [], "entries": [entry]},
    }
    _core.write_package(path, {}, {f"__ingot__/{name}": json.dumps(it).encode() for name, it in documents.items()})


def peak_bytes():
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))


def measure(warm_up, path, device):
    x = np.arange(8, dtype=np.float32)
    if device != "cpu":
        import torch

        x = torch.from_numpy(x).to(device)
    ingot.load(warm_up, device)(x)
    peak, start = peak_bytes(), time.process_time()
    model = ingot.load(path, device)
    loaded, grown = time.process_time(), peak_bytes() - peak
    assert model(x).tolist() == x.tolist()
    print(json.dumps([loaded - start, grown, time.process_time() - loaded]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, nargs="+", default=[1000, 2000, 5000, 10000])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure(*options.measure, options.device)
        return
    name = "cuda:0" if options.device == "cuda" else options.device
    target = "cpu" if name == "cpu" else next(it["target"] for it in _core.devices() if it["name"] == name)
    print("Processor time and peak host memory; the least of the repeats.")
    print(f"{'steps':>7} {'load, ms':>9} {'us a step':>10} {'MB':>6} {'bytes a step':>13} {'first call, ms':>15}")
    with tempfile.TemporaryDirectory() as folder:
        write(warm_up := f"{folder}/small.ingot", 2, target)
        for steps in options.steps:
            write(path := f"{folder}/model.ingot", steps, target)
            arguments = [sys.executable, __file__, "--device", options.device, "--measure", warm_up, path]
            try:
                runs = [json.loads(subprocess.check_output(arguments)) for _ in range(options.repeats)]
            except subprocess.CalledProcessError:
                print(f"{steps:7} failed")
                continue
            load, grown, call = np.min(runs, axis=0)
            print(
                f"{steps:7} {load * 1e3:9.1f} {load * 1e6 / steps:10.1f} {grown / 1e6:6.1f} {grown / steps:13.0f}"
                f" {call * 1e3:15.1f}"
            )


if __name__ == "__main__":
    main()
