"""PyTorch's OpInfo entries for fp32, and a seeded choice among their samples."""

import copy
import dataclasses
import random
import sys

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

# This wrapper reseeds PyTorch around a random op. It belongs to PyTorch's tests, not to the op.
for _name, _module in list(sys.modules.items()):
    if _name.startswith("torch.testing._internal") and "wrapper_set_seed" in vars(_module):
        _module.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)

OPS = {op.full_name: op for op in op_db if torch.float32 in op.supported_dtypes("cuda")}
_EDGE_CASES = 2
# What eager saves for their gradients differs between devices. A package gives the GPU's version on all.
_SAVES_BY_DEVICE = ("native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update")


@dataclasses.dataclass
class Sample:
    """A call of an op. Its tensors become a package's inputs, and its other arguments are closed over."""

    op: object
    device: str
    number: int
    leaves: list
    tree: pytree.TreeSpec

    @property
    def tensors(self):
        return [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def fresh(self):
        """Copies of the tensors, with their strides, offsets and aliasing."""
        dense = all(tensor.layout == torch.strided for tensor in self.tensors)
        return copy.deepcopy(self.tensors) if dense else [tensor.clone() for tensor in self.tensors]

    def _arguments(self, tensors):
        given = iter(tensors)
        return self.tree.unflatten([next(given) if isinstance(x, torch.Tensor) else x for x in self.leaves])

    def __call__(self, tensors):
        args, kwargs = self._arguments(tensors)
        result = self.op.op(*args, **kwargs)
        return result[0] if self.op.name in _SAVES_BY_DEVICE and self.device == "cpu" else result

    def __str__(self):
        args, kwargs = self._arguments(f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for t in self.tensors)
        return f"#{self.number} {args} {kwargs}".replace("'", "")[:300]

    def resized(self, new_size):
        """The same call on other sizes above 1, with random values in each tensor's own range."""

        def resize(tensor):
            low, high = tensor.nan_to_num(0, 0, 0).aminmax()
            return low + (high - low) * torch.rand([new_size(n) if n > 1 else n for n in tensor.shape]).to(tensor)

        return dataclasses.replace(self, leaves=pytree.tree_map_only(torch.Tensor, resize, self.leaves))


def _every(name, device):
    op = OPS[name]
    for number, given in enumerate(op.sample_inputs(device, torch.float32, set_seed=False)):
        yield Sample(op, device, number, *pytree.tree_flatten(((given.input, *given.args), given.kwargs)))


def spread(name, device, count, seed):
    """Up to `count` samples. Up to two with an empty tensor, and two with a 0-d one, are always among them."""
    found = list(_every(name, device))
    random.Random(seed).shuffle(found)
    empty = [s for s in found if any(t.numel() == 0 for t in s.tensors)]
    scalar = [s for s in found if any(t.ndim == 0 for t in s.tensors)]
    plain = [s for s in found if all(t.ndim and t.numel() for t in s.tensors)]
    ordered = {s.number: s for s in [*empty[:_EDGE_CASES], *scalar[:_EDGE_CASES], *plain, *found]}
    return list(ordered.values())[:count]


def roomy(name, device, seed):
    """One sample whose first tensor has several elements, as a list that is empty if there is none."""
    found = [s for s in _every(name, device) if s.tensors and s.tensors[0].numel() > 1]
    found = [s for s in found if all(t.numel() for t in s.tensors)]
    return random.Random(seed).sample(found, min(1, len(found)))
