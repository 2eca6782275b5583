"""Watches an eager run, and stops it where more than one result would be right. All else is compared bit for bit."""

import math

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

# How far from eager's a tensor may be. A bfloat16 that one op has rounded is the same once stored, but the next op may
# see it wider. After a second op only a comparison or an integer is sure to be the same.
EXACT, ROUNDED, WIDER, CLOSE = range(4)

MOST_ELEMENTS = 400_000
_MOST_WORK = 20 * MOST_ELEMENTS

_SUMS = {"sum", "mean", "cumsum", "index_add", "scatter_add"}
_PRODUCTS = {"mm", "bmm", "addmm", "convolution"}
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_APPROXIMATE = {"_softmax", "_log_softmax", "native_layer_norm", "exp", "tanh", "sigmoid", _ATTENTION}
_DIVISIONS = {"div", "floor_divide", "remainder", "fmod"}
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "mean"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}


class Undefined(Exception):
    pass


def same(a, b):
    """By element. Any NaN equals any other, and the two zeros differ."""
    if not a.is_floating_point():
        return a == b
    return ((a == b) & (a.signbit() == b.signbit())) | (a.isnan() & b.isnan())


def _require(holds, reason):
    if not holds:
        raise Undefined(reason)


def _memory(tensor):
    return tensor.untyped_storage()._cdata


def _finite(x):
    return x.double().nan_to_num(0, 0, 0).abs()


def _unit(x):
    """The greatest power of two that divides each finite element."""
    fraction, exponent = torch.frexp(_finite(x).flatten())
    whole = (fraction * 2.0**53).long()
    units = torch.ldexp((whole & -whole).double(), exponent.double() - 53)[whole != 0]
    return units.min().item() if units.numel() else 1.0


def _with_floats(convert, tree):
    return pytree.tree_map_only(torch.Tensor, lambda x: convert(x) if x.is_floating_point() else x, tree)


def _check_sum(op, name, args, kwargs):
    """No partial sum may round, in whatever order the terms come."""
    terms = [x for x in pytree.tree_leaves(args) if isinstance(x, torch.Tensor) and x.is_floating_point()]
    if not terms:
        return
    units, limits = list(map(_unit, terms)), torch.finfo(terms[0].dtype)
    units = units[::-1] if name == "convolution" else units
    unit = min([*units[:-2], units[-2] * units[-1]]) if name in _PRODUCTS else min(units)
    totals = op(*_with_floats(_finite, args), **kwargs)
    most = totals.nan_to_num(0).max().item() if totals.numel() else 0
    most *= terms[0].numel() // max(totals.numel(), 1) if name == "mean" else 1
    _require(unit >= limits.tiny and most <= min(2 * unit / limits.eps, limits.max), "a sum rounds")


def _check_work(op, name, args, kwargs, tensors):
    """Two large operands can give a result that would take minutes."""
    counts = sorted(math.prod(filter(None, x.shape)) for x in tensors)
    if math.prod(counts[-2:]) > _MOST_WORK and not op._schema.is_mutable:
        forms = pytree.tree_map_only(torch.Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), args)
        depth = {_ATTENTION: tensors[1].numel(), "convolution": 64}.get(name, 1)
        depth = max(tensors[-1].shape[-2], 1) if name.endswith("mm") else depth
        _require(pytree.tree_leaves(op(*forms, **kwargs))[0].numel() * depth <= _MOST_WORK, "it is too large")


def _bytes(x):
    count = x.untyped_storage().nbytes() // x.itemsize
    first = torch.arange(count).as_strided(x.shape, x.stride(), x.storage_offset()).flatten() * x.itemsize
    return (first[:, None] + torch.arange(x.itemsize)).flatten()


def _check_write(op, name, target, others):
    shared = [other for other in others if _memory(other) == _memory(target)]
    if shared or not target.is_contiguous():
        written = _bytes(target)
        _require(written.bincount().le(1).all(), "a place is written twice")
        for other in shared:
            own = other.shape == target.shape and torch.equal(_bytes(other), written)
            elementwise = name == "copy" or torch.Tag.pointwise in op.tags
            _require((own and elementwise) or not torch.isin(_bytes(other), written).any(), "it reads what it writes")


def _check_cast(source, dtype):
    if source.is_floating_point() and not dtype.is_floating_point and dtype != torch.bool:
        limits, wide = torch.iinfo(dtype), source.double()
        _require(((wide >= limits.min) & (wide < limits.max)).all(), "a float is outside the integer's range")


def _check_division(name, a, b):
    b = torch.as_tensor(b)
    if not a.is_floating_point() and a.dtype != torch.bool:
        _require(not ((a == torch.iinfo(a.dtype).min) & (b == -1)).any(), "a quotient overflows")
        _require(a.numel() > 0 or b.all(), "nothing is divided by zero")
    elif name != "div":
        # Eager's vector code and its scalar code differ there.
        _require(not ((_finite(a) > 1e30 * _finite(b)) & (b != 0)).any(), "a quotient overflows")


def _check_repeats(name, args, result):
    """Of several different values for one place, any may stay."""
    if name == "index_put":
        found, given = torch.ops.aten.index(result, args[1]), args[2]
    elif name == "index_copy":
        found, given = result.index_select(args[1], args[2]), args[3]
    else:
        found, given = result.gather(args[1], args[2]), torch.as_tensor(args[3], dtype=result.dtype)
        given = given[tuple(map(slice, found.shape))] if given.ndim else given
    _require(same(found, given).all(), "a place is written twice")


class Referee(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        # With a tensor of each storage, which keeps its number from being used again.
        self._distances = {}
        self.longest_norm = 0

    def distance(self, tensor):
        return self._distances.get(_memory(tensor), (EXACT,))[0]

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.overloadpacket.__name__.removesuffix("_")
        tensors = [x for x in pytree.tree_leaves(args) if isinstance(x, torch.Tensor)]
        distance = max(map(self.distance, tensors), default=EXACT)
        if op is torch.ops.aten.view.dtype:
            _require(distance == EXACT and not args[0].isnan().any(), "the bits are not settled")
            _require(not op(*args).isnan().any(), "the bits are not settled")
        if op.is_view or name == "_unsafe_view":
            return op(*args, **kwargs)
        accumulates = name == "index_put" and args[3:] == (True,)
        self._before(op, name, args, kwargs, tensors, accumulates)
        rounds = name in _ARITHMETIC and torch.bfloat16 in (x.dtype for x in tensors)
        wide = op(*_with_floats(lambda x: x.to(torch.float32, copy=True), args), **kwargs) if rounds else None
        result = op(*args, **kwargs)
        first = pytree.tree_leaves(result)[0]
        if name in ("scatter", "index_copy", "index_put") and not accumulates:
            _check_repeats(name, args, result)
        elif (name in _SUMS or name in _PRODUCTS or accumulates) and result.is_floating_point():
            _require(not ((result == 0) & result.signbit()).any(), "a sum of -0 may start from 0")
        if distance != EXACT:
            settles = name in _COMPARISONS or (name == "_to_copy" and not first.is_floating_point())
            goes_on = name in _ARITHMETIC - {"mean"} and first.dtype == torch.bfloat16
            _require(distance != CLOSE and (settles or goes_on), "it uses a value that need not be exact")
            distance = EXACT if settles else WIDER
        elif name in _APPROXIMATE:
            distance = CLOSE
        elif rounds and first.dtype == torch.bfloat16 and not same(first.float(), wide).all():
            distance = ROUNDED
        if distance != EXACT:
            _require(not op._schema.is_mutable, "it writes a value that need not be exact")
            self._distances[_memory(first)] = distance, first
        return result

    def _before(self, op, name, args, kwargs, tensors, accumulates):
        _check_work(op, name, args, kwargs, tensors)
        if name in ("convolution", _ATTENTION):
            _require(all(x.isfinite().all() for x in tensors), "a term that is masked may be skipped")
            _require(all(x.numel() for x in tensors), "eager's attention divides by a size of 0")
        if name == "native_layer_norm":
            self.longest_norm = max(self.longest_norm, math.prod(args[1]))
        if op._schema.is_mutable:
            _check_write(op, name, tensors[0], tensors[1:])
        if name in _SUMS or name in _PRODUCTS or accumulates:
            _check_sum(op, name, args, kwargs)
        elif name == "_to_copy":
            _check_cast(args[0], kwargs.get("dtype", args[0].dtype))
        elif name == "copy":
            _check_cast(args[1], args[0].dtype)
        elif name in _DIVISIONS:
            _check_division(name, *args[:2])
        elif name in _APPROXIMATE:
            _require(args[0].dtype == torch.float32 and (_finite(args[0]) < 64).all(), "its error has no tight bound")
            _require(
                "softmax" not in name or math.prod(args[0].shape[args[1] :][:1]) <= 4096, "eager's long sum drifts"
            )
