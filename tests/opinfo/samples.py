"""PyTorch's OpInfo entries, and a seeded choice among their samples."""

import copy
import dataclasses
import random
import sys
from collections.abc import Callable

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

# This wrapper reseeds PyTorch around a random op. It belongs to PyTorch's tests, not to the op.
for _name, _module in list(sys.modules.items()):
    if _name.startswith("torch.testing._internal") and "wrapper_set_seed" in vars(_module):
        _module.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)

OPS = {op.full_name: op for op in op_db}
_EDGE_CASES = 2
# What eager saves for their gradients differs between devices. A package gives the GPU's version on all.
_SAVES_BY_DEVICE = ("native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update")


@dataclasses.dataclass
class Sample:
    """A call of an op. Its tensors become a package's inputs, and its other arguments are closed over.

    `prepare` makes each of the op's tensors from an input, and `function` stands in for the op.
    """

    op: object
    device: str
    number: int
    leaves: list
    tree: pytree.TreeSpec
    prepare: Callable = lambda tensor: tensor
    function: Callable | None = None

    @property
    def tensors(self):
        return [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def fresh(self):
        """Copies of the tensors, with their strides, offsets and aliasing."""
        dense = all(tensor.layout == torch.strided for tensor in self.tensors)
        return copy.deepcopy(self.tensors) if dense else [tensor.clone() for tensor in self.tensors]

    def mapped(self, function, **changes):
        return dataclasses.replace(self, leaves=pytree.tree_map_only(torch.Tensor, function, self.leaves), **changes)

    def _arguments(self, tensors):
        given = iter(tensors)
        return self.tree.unflatten([next(given) if isinstance(x, torch.Tensor) else x for x in self.leaves])

    def __call__(self, tensors):
        args, kwargs = self._arguments(map(self.prepare, tensors))
        if self.function:
            return self.function(*args, **kwargs)
        result = self.op.op(*args, **kwargs)
        rounds_its_mean = self.op.name == "native_layer_norm" and args[0].dtype == torch.bfloat16
        return result[0] if self.device == "cpu" and (self.op.name in _SAVES_BY_DEVICE or rounds_its_mean) else result

    def __str__(self):
        args, kwargs = self._arguments(f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for t in self.tensors)
        return f"#{self.number} {args} {kwargs}".replace("'", "")[:300]

    def resized(self, new_size):
        """The same call on other sizes above 1, with random values in each tensor's own range."""

        def resize(tensor):
            low, high = tensor.nan_to_num(0, 0, 0).aminmax()
            return low + (high - low) * torch.rand([new_size(n) if n > 1 else n for n in tensor.shape]).to(tensor)

        return self.mapped(resize)


def names(dtype):
    """The entries that take it on a GPU."""
    return [name for name, op in OPS.items() if getattr(torch, dtype) in op.supported_dtypes("cuda")]


def _numbered(op, device, inputs):
    for number, given in enumerate(inputs):
        yield Sample(op, device, number, *pytree.tree_flatten(((given.input, *given.args), given.kwargs)))


def every(name, device, dtype, largest):
    """Those that have no tensor of more than `largest` elements, if there are any."""
    found = list(_numbered(OPS[name], device, OPS[name].sample_inputs(device, dtype, set_seed=False)))
    return [sample for sample in found if all(t.numel() <= largest for t in sample.tensors)] or found


def spread(found, count, seed):
    """Up to `count` of them. Up to two with an empty tensor, and two with a 0-d one, are among those."""
    random.Random(seed).shuffle(found)
    empty = [s for s in found if any(t.numel() == 0 for t in s.tensors)]
    scalar = [s for s in found if any(t.ndim == 0 for t in s.tensors)]
    plain = [s for s in found if all(t.ndim and t.numel() for t in s.tensors)]
    most = min(_EDGE_CASES, count // 3)
    ordered = {s.number: s for s in [*empty[:most], *scalar[:most], *plain, *found]}
    return list(ordered.values())[:count]


def roomy(found, count, seed):
    """Up to `count` of them whose first tensor has several elements."""
    found = [s for s in found if s.tensors and s.tensors[0].numel() > 1]
    found = [s for s in found if all(t.numel() and t.layout == torch.strided for t in s.tensors)]
    return random.Random(seed).sample(found, min(count, len(found)))


def faulty(name, device):
    """The calls that PyTorch lists as errors."""
    op = OPS[name]
    errors = op.error_inputs(device, set_seed=False) if op.error_inputs_func else ()
    return list(_numbered(op, device, (error.sample_input for error in errors)))
