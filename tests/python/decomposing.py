"""Compares our decompositions with PyTorch's ops: at once on the CPU device, through the IR, or in a package."""

import torch
from exporting import compiled
from interpreting import interpreted
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import ingot
from ingot._compiler.kernels import cpu_order
from ingot._compiler.kernels.registry import DECOMPOSITIONS


class Decomposing(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.used = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in DECOMPOSITIONS:
            with self:
                result = DECOMPOSITIONS[op](*args, **(kwargs or {}))
            if result is not NotImplemented:
                self.used += 1
                return result
        return op(*args, **(kwargs or {}))


def decomposed(function, *args, **kwargs):
    with ingot.on_cpu(), Decomposing() as mode:
        result = function(*args, **kwargs)
    assert mode.used, "no decomposition ran"
    return result


def decomposed_as_on_cpu(function, *args, **kwargs):
    """`decomposed` takes the course of a GPU; this, that of a model on the CPU."""
    with cpu_order.as_on_cpu_if(lambda: True):
        return decomposed(function, *args, **kwargs)


def layout(x):
    return [stride for size, stride in zip(x.shape, x.stride()) if size > 1] if x.numel() else []


def check(function, *args, tolerance=None, **kwargs):
    """Values, dtypes and strides must be eager's."""
    got, expected = decomposed(function, *args, **kwargs), function(*args, **kwargs)
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    assert [layout(x) for x in tree_leaves(got)] == [layout(x) for x in tree_leaves(expected)]


def check_lowered(function, *args, tolerance=None, **kwargs):
    """The same for ops that have a rule, through the IR's interpreter."""

    def model(*tensors):
        given = iter(tensors)
        return tree_leaves(function(*tree_map_only(torch.Tensor, lambda _: next(given), args), **kwargs))

    tensors = tuple(x for x in tree_leaves(args) if isinstance(x, torch.Tensor))
    run, expected = interpreted(model, tensors), model(*tensors)
    torch.testing.assert_close(run(*tensors), expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    assert list(map(layout, run.variant(*tensors).trace.results)) == list(map(layout, expected))


def exported(function, example, dynamic_shapes, device, folder):
    """The function as a package on that device, taking and returning CPU tensors."""

    def move(tree, to):
        return tree_map_only(torch.Tensor, lambda x: x.to(to), tree)

    model = compiled(function, move(example, device), folder, device, dynamic_shapes, validate=False)
    return lambda *args: move(model(*move(args, device)), "cpu")


def check_exported(function, inputs, dynamic_shapes, device, folder, tolerance=None):
    """Exports with the first of the inputs, and compares with eager on all of them."""
    model = exported(function, inputs[0], dynamic_shapes, device, folder)
    for args in inputs:
        torch.testing.assert_close(model(*args), function(*args), rtol=tolerance, atol=tolerance, equal_nan=True)
