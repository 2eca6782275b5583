"""Small packages written by hand, from copies, fills and host calls, so that their tests need no compiler."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import ingot
from ingot import _core

ROOT = Path(__file__).parents[2]
IN_TREE = Path(ingot.__file__).is_relative_to(ROOT / "python")
COMMAND = ROOT / "build/ingot" if IN_TREE else Path(sys.executable).with_name("ingot")
LIBRARY = ROOT / "build/libingot.so" if IN_TREE else Path(ingot.__file__).with_name("lib") / "libingot.so"
ITEM_BYTES = {"bool": 1, "float8_e4m3fn": 1, "bfloat16": 2, "float32": 4, "int64": 8, "complex64": 8}


def command(*arguments):
    return subprocess.run([COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=120)


def build(source, language, output, *options):
    compiler = os.environ.get("CXX", "c++")
    subprocess.run([compiler, "-x", language, "-", "-o", output, *options], input=source, text=True, check=True)
    return output


def parameter(name, tree, kind="either", default=None):
    return {"name": name, "kind": kind, "tree": tree, "required": default is None, "default": default}


class Entry:
    """An entry of one variant, whose tensors are vectors. Each method that adds a tensor returns it."""

    def __init__(self, name="forward"):
        self.name, self.names, self.parameters, self.result = name, [], None, 0
        keys = "symbols", "exprs", "guards", "inputs", "buffers", "steps", "outputs"
        self.variant = {key: [] for key in keys}

    def add(self, key, item):
        self.variant[key].append(item)
        return len(self.variant[key]) - 1

    def expr(self, *node):
        return self.add("exprs", list(node))

    def symbol(self, name, source, **fields):
        return self.expr("symbol", self.add("symbols", {"name": name, "source": source, **fields}))

    def _vector(self, kind, index, dtype, size):
        return {"buffer": self.add("buffers", {"kind": kind, "index": index}), "dtype": dtype, "size": size}

    def tensor(self, name, dtype="float32", size=None):
        source = {"kind": "size", "input": len(self.names), "axis": 0}
        size = self.symbol(f"{name}_size", source, min=0, max=64) if size is None else self.expr("int", size)
        self.names.append(name)
        record = {"kind": "tensor", "dtype": dtype, "sizes": [size], "strides": [self.expr("int", 1)]}
        return self._vector("input", self.add("inputs", record), dtype, size)

    def scalar(self, name, kind):
        """Adds a scalar input that is also the next output."""
        self.names.append(name)
        source = {"kind": "scalar", "input": self.add("inputs", {"kind": kind})}
        value = self.symbol(name, source, float=kind == "float")
        self.add("outputs", {"kind": kind, "value": value})
        return value

    def none(self, name):
        self.names.append(name)
        self.add("inputs", {"kind": "none"})

    def weight(self, index, size):
        return self._vector("weight", index, "float32", self.expr("int", size))

    def output(self, like):
        index = self.add("outputs", {"kind": "tensor", "dtype": like["dtype"], "sizes": [like["size"]]})
        return self._vector("output", index, like["dtype"], like["size"])

    def step(self, op, operands, **fields):
        zero = self.expr("int", 0)
        operands = [{"buffer": tensor["buffer"], "offset": zero, "access": access} for tensor, access in operands]
        self.add("steps", {"op": op, "name": op, "source": "model.py:1", "operands": operands, **fields})

    def bytes(self, tensor):
        return self.expr("mul", tensor["size"], self.expr("int", ITEM_BYTES[tensor["dtype"]]))

    def copy(self, source, destination=None):
        """Copies to a new output by default."""
        self.step("copy", [(source, "r"), (destination or self.output(source), "w")], bytes=self.bytes(source))

    def host(self, function, source, *arguments):
        """Adds the output `function(source, *arguments)`."""
        view = {"dtype": source["dtype"], "sizes": [source["size"]], "strides": [self.expr("int", 1)]}
        arguments = [{"operand": 0, **view}, *arguments, {"operand": 1, **view}]
        self.step(
            "host", [(source, "r"), (self.output(source), "w")], function=function, arguments=arguments, results=1
        )

    def record(self):
        parameters = self.parameters or [parameter(name, index) for index, name in enumerate(self.names)]
        variants = [self.variant | {"result": self.result}]
        return {"name": self.name, "inputs": self.names, "signature": {"parameters": parameters}, "variants": variants}


def write(path, *entries, weights=None, state=(), kernels=()):
    """Writes the same plan for the CPU and for each GPU that is attached."""
    weights = weights or {}
    targets = sorted({"cpu", *(device["target"] for device in _core.devices())})
    records = [
        {"name": name, "dtype": "float32", "sizes": list(value.shape), "state": name in state}
        for name, value in weights.items()
    ]
    blobs = {"manifest": {"producer": {"ingot": ingot.__version__}, "targets": targets, "weights": records}}
    for target in targets:
        blobs[f"plan/{target}"] = {"target": target, "kernels": kernels, "entries": [e.record() for e in entries]}
    blobs |= {f"kernel/{kernel['binary']}": "never loaded" for kernel in kernels}
    _core.write_package(path, weights, {f"__ingot__/{name}": json.dumps(blob).encode() for name, blob in blobs.items()})
    return path


def identity(path, dtype="float32"):
    entry = Entry()
    entry.copy(entry.tensor("x", dtype))
    return write(path, entry)


def memory(path):
    """`forward(x)` returns the previous x, at first zeros, and `bias()` returns a weight, at first 0, 1, 2."""
    forward, bias = Entry(), Entry("bias")
    previous = forward.weight(0, 3)
    forward.copy(previous)
    forward.copy(forward.tensor("x", size=3), previous)
    bias.copy(bias.weight(1, 3))
    weights = {"previous": np.zeros(3, np.float32), "bias": np.arange(3, dtype=np.float32)}
    return write(path, bias, forward, weights=weights, state=["previous"])


def seeds(path):
    """`forward(x)` returns the call's seed."""
    entry = Entry()
    entry.tensor("x")
    entry.add("outputs", {"kind": "int", "value": entry.symbol("seed", {"kind": "seed"})})
    return write(path, entry)


def scalars(path):
    """`forward(x, /, count, *, scale=0.5, flag=True, mask=None, mode="sum")` returns the first four."""
    entry = Entry()
    entry.copy(entry.tensor("x"))
    for name, kind in ("count", "int"), ("scale", "float"), ("flag", "bool"):
        entry.scalar(name, kind)
    entry.none("mask")
    entry.parameters = [
        parameter("x", 0, "positional"),
        parameter("count", 1),
        parameter("scale", 2, "keyword", [0.5]),
        parameter("flag", 3, "keyword", [True]),
        parameter("mask", 4, "keyword", [None]),
        parameter("mode", {"const": "sum"}, "keyword", []),
    ]
    entry.result = {"tuple": [0, 1, 2, 3]}
    return write(path, entry)
