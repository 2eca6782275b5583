"""The ways from a function to something that runs it. It takes, and gives, a list with an item for each case."""

import pathlib
import sys
import tempfile

import torch
from torch.utils import _pytree as pytree

import ingot
from ingot._compiler.capture.tape import Read

sys.path.append(str(pathlib.Path(__file__).parents[1] / "python"))
import interpreting


def packaged(function, groups, shapes, options, *, validate=False):
    device = options.device
    target = "cpu" if device == "cpu" else "sm_{}{}".format(*torch.cuda.get_device_capability())
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "op.ingot")
        ingot.export(function, (groups,), path, shapes, [target], validate=validate, tune=False)
        model = ingot.load(path, device)

    def run(groups):
        # With no tensor to go by, a package gives arrays of its own.
        results = pytree.tree_map_only(lambda x: hasattr(x, "__dlpack__"), torch.from_dlpack, model(groups))
        return list(map(pytree.tree_leaves, results))

    return run


def interpreted(function, groups, shapes, options):
    """Runs the IR as the last pass leaves it, and compiles no generated kernel."""

    def counted(groups):
        return [[len(leaves), *leaves] for leaves in map(pytree.tree_leaves, function(groups))]

    model = interpreting.interpreted(counted, (groups,), shapes)
    # Only a package checks what a trace has assumed of a number that it reads.
    if shapes and any(isinstance(r, Read) for each in model.compilations for r in each.trace.tape.records):
        return packaged(function, groups, shapes, options)

    def run(groups):
        flat = iter(model(groups, after="assign_buffers"))
        return [[next(flat) for _ in range(count)] for count in flat]

    return run


def build(function, groups, shapes, options):
    return (interpreted if options.interpret else packaged)(function, groups, shapes, options)
