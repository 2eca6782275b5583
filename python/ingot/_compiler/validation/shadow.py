"""Repeats each op of an eager run in a higher precision, on a shadow of each float tensor, to find eager's own error.

The model sees only its own tensors, so it takes its usual course. Integers have no shadows. One run shows one way
that rounding can fall, which says little of a short row or a tie. So later runs add noise of the size of rounding to
the shadows, let them decide the integers, and turn near ties the other way.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from ingot._compiler.capture.weights import memory_of
from ingot._compiler.eager import kernels
from ingot._compiler.eager.reference import tensors_in, written_by
from ingot._compiler.eager.screen import Rehearsals, Screen, name_of, plain_attention
from ingot._compiler.triton.call import KernelCall
from ingot._compiler.triton.eager import EagerLauncher
from ingot._compiler.validation.shadow_memory import LARGE, NOISE, Noise, ShadowMemory, is_float, wider, with_parts
from ingot._compiler.validation.ties import Ties
from ingot._torch import pytree

# These give only values that they were given, unless they change the dtype.
_MOVING = {
    *("_to_copy", "copy", "clone", "_unsafe_view", "cat", "stack", "repeat", "flip", "roll", "constant_pad_nd"),
    *("embedding", "index", "index_select", "gather", "index_put", "index_copy", "scatter", "slice_scatter"),
    *("where", "masked_fill", "masked_select", "tril", "triu", "relu", "abs", "neg", "clamp", "clamp_min", "clamp_max"),
    *("max", "min", "amax", "amin", "maximum", "minimum", "sort", "topk", "max_pool2d_with_indices", "fill", "zero"),
}
_MATMULS = ("mm", "mv", "dot", "attention")
_TF32 = 2.0**-10
# A tie inside a kernel can be turned only by magnifying the error of its operands.
_MAGNIFIED = 8


def _may_take_tf32(name: str) -> bool:
    if "convolution" in name or "rnn" in name:
        return bool(torch.backends.cudnn.conv.fp32_precision == "tf32")  # type: ignore[attr-defined]
    return torch.backends.cuda.matmul.fp32_precision == "tf32" and any(word in name for word in _MATMULS)


@functools.cache
def _reads_no_values(op: Any) -> bool:
    name = name_of(op)
    views = op.is_view or torch.Tag.inplace_view in op.tags or name == "_unsafe_view"
    return bool(views or "empty" in name or name.endswith("_like") or name.startswith("new_"))


class Shadows(Screen):
    """Run 0 adds no noise. `on_gpu` says that a GPU is on either side of the comparison, where `tl.dot` takes TF32."""

    def __init__(self, rehearsals: Rehearsals, most_ops: float, number: int, *, on_gpu: bool) -> None:
        super().__init__(rehearsals, most_ops, resized=False, suspicious=False)
        self.met_ties = False
        self._number, self._on_gpu = number, on_gpu
        self.memory, self._noise = ShadowMemory(), Noise(number)
        # Every fourth run leaves ties alone, as turning them may make a call invalid.
        self._ties = Ties(number - 1 - number // 4, self._noise.uniform) if number % 4 else None

    def apply(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = name_of(op)
        given = [] if _reads_no_values(op) else tensors_in([args, list(kwargs.values())])
        if not given or given[0].is_meta:
            return super().apply(op, args, kwargs)
        written = written_by(op, args, kwargs)
        targets = {id(t): self.memory.writable(t) if is_float(t) else t.clone() for t in written}
        before = args, kwargs
        if self._ties and written and (name == "copy" or name not in _MOVING):
            before = pytree.tree_map_only(torch.Tensor, lambda t: t.clone() if id(t) in targets else t, before)
        result = super().apply(op, args, kwargs)
        if torch.Tag.nondeterministic_seeded in op.tags and "attention" not in name and "rnn" not in name:
            for tensor in filter(is_float, written):
                targets[id(tensor)].copy_(tensor)
            return result
        floats, made = list(filter(is_float, given)), list(filter(is_float, [*written, *tensors_in(result)]))
        if not (self._number or made):
            return result
        rounds = bool(made) and not (name in _MOVING and len({t.dtype for t in (*floats, *made)}) == 1)
        shadowed = {id(t): targets[id(t)] if id(t) in targets else self.memory.value(t) for t in given}
        turned = self._turn(op, name, before, (args, kwargs), shadowed, result)
        if rounds or any(shadowed[id(t)] is not t for t in floats):
            again = self._repeat(op, args, kwargs, shadowed, floats, written, rounds)
            if isinstance(result, float) and isinstance(again, float):
                return again
            for tensor in written:
                self._settle(tensor, targets[id(tensor)], True, rounds)
            for tensor, shadow in zip(tensors_in(result), tensors_in(again)):
                if id(tensor) not in targets:
                    self._settle(tensor, shadow, False, rounds)
        if turned is not None:
            last = tensors_in(result)[-1]
            self.memory.value(last).copy_(turned)
            last.copy_(turned)
        return result

    def _turn(self, op: Any, name: str, before: Any, given: Any, shadowed: dict[int, Any], result: Any) -> Any:
        if self._ties is None:
            return None

        def wide(tensor: torch.Tensor) -> torch.Tensor:
            return shadowed.get(id(tensor), tensor)

        turned = self._ties.turned(op, name, before, pytree.tree_map_only(torch.Tensor, wide, given), result)
        if turned is not None and not torch.equal(turned, tensors_in(result)[-1]):
            self.met_ties = self.suspicious = True
        return turned

    def _repeat(
        self,
        op: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        shadowed: dict[int, torch.Tensor],
        floats: list[torch.Tensor],
        written: list[torch.Tensor],
        rounds: bool,
    ) -> Any:
        """The op on the shadows: in a wider dtype, or else in its own where it has no such form."""
        sums = rounds and torch.Tag.pointwise not in op.tags and name_of(op) not in _MOVING
        tf32 = sums and self._on_gpu and _may_take_tf32(name_of(op))
        writes = set(map(id, written))

        def attempt(wide: torch.dtype | None) -> Any:
            operands = {}
            for tensor in floats:
                x = shadowed[id(tensor)].to(tensor.dtype if wide is None else with_parts(tensor.dtype, wide))
                # The error of a sum follows the size of its terms, which may cancel.
                size = _TF32 if tf32 and tensor.dtype == torch.float32 else self._number and NOISE.get(tensor.dtype)
                operands[id(tensor)] = self._noisy_terms(x, size) if sums and size and id(tensor) not in writes else x

            def convert(x: Any) -> Any:
                if isinstance(x, torch.dtype) and wide and (x.is_floating_point or x.is_complex):
                    return with_parts(x, wide)
                if isinstance(x, list | tuple):
                    return list(map(convert, x))
                return operands.get(id(x), shadowed.get(id(x), x))

            function = functools.partial(plain_attention, op) if wide and "_scaled_dot_product" in name_of(op) else op
            again = function(*map(convert, args), **{key: convert(value) for key, value in kwargs.items()})
            for tensor in (t for t in written if is_float(t) and operands[id(t)] is not shadowed[id(t)]):
                shadowed[id(tensor)].copy_(operands[id(tensor)])
            return again

        narrow = [t for t in (written if rounds else floats) if shadowed[id(t)].dtype == t.dtype and t.nbytes > LARGE]
        widest = torch.float64 if any(wider(t.dtype).itemsize == 8 for t in floats) else torch.float32
        for wide in (widest, None) if op.namespace == "aten" and not narrow else (None,):
            try:
                return attempt(wide)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, ValueError):
                continue
        # The op is particular about layouts too. Its result starts anew, with no error.
        for tensor in written:
            shadowed[id(tensor)].copy_(tensor)
        return None

    def _noisy_terms(self, x: torch.Tensor, size: float) -> torch.Tensor:
        return self._noise.truncated(x, size if size == _TF32 else 2 * size)

    def _settle(self, tensor: torch.Tensor, shadow: torch.Tensor, in_place: bool, rounds: bool) -> None:
        if shadow.shape != tensor.shape or tensor.numel() == 0:
            return
        if not is_float(tensor):
            if self._number and shadow.dtype == tensor.dtype and not torch.equal(tensor, shadow):
                self.met_ties = self.suspicious = True
                tensor.copy_(shadow)
            return
        noisy = shadow
        if self._number and rounds and not (in_place and shadow.dtype == tensor.dtype and shadow.nbytes > LARGE):
            x = shadow.to(with_parts(tensor.dtype, wider(tensor.dtype)))
            noisy = self._noise.rounded(
                x, tensor.dtype, x == tensor.to(x.dtype) if shadow.dtype != tensor.dtype else None
            )
        if not in_place:
            self.memory.keep(tensor, noisy)
        elif noisy is not shadow:
            shadow.copy_(noisy)

    def launch(self, launcher: EagerLauncher, call: KernelCall) -> None:
        """A kernel has no higher precision. It runs again on the shadows, rounded, which carries their error on."""
        written = {memory_of(tensor): tensor for tensor in launcher.written(call)}
        decides = self._ties is not None and not all(map(is_float, written.values()))
        terms = _TF32 if self._on_gpu and kernels.has_dot(call) else 2 * NOISE[torch.float32] * bool(self._number)
        copies = {key: kernels.whole(tensor).clone() for key, tensor in written.items()}
        for key, tensor in kernels.memories(call).items():
            own, shadow = kernels.whole(tensor), self.memory.whole(tensor)
            if shadow is not None and decides and key not in written and own.nbytes <= LARGE:
                error = (shadow - own.to(shadow.dtype)).nan_to_num(0, 0, 0)
                self.met_ties = self.suspicious = True
                moved = shadow + error * (_MAGNIFIED if self._number % 2 else -_MAGNIFIED)
                shadow = moved.where(moved.sign() == shadow.sign(), shadow)
            if shadow is not None:
                copies[key] = shadow.to(own.dtype, copy=key in written)
            if terms and own.dtype == torch.float32 and key not in written and own.nbytes <= LARGE:
                copies[key] = self._noise.truncated(copies.get(key, own), terms)
        blank = {key: copies[key].clone() for key in written if copies[key].nbytes <= LARGE}
        super().launch(launcher, kernels.redirected(call, copies))
        super().launch(launcher, call)
        for key, tensor in written.items():
            own, copy = kernels.whole(tensor), copies[key]
            if not is_float(tensor):
                self._settle(own, copy, True, False)
                continue
            if key in blank:
                wide, old = copy.to(wider(copy.dtype)), self.memory.whole(tensor)
                untouched = wide == blank[key].to(wide.dtype)
                wide = self._noise.rounded(wide, own.dtype) if self._number else wide
                copy = torch.where(untouched, (copy if old is None else old).to(wide.dtype), wide)
            self.memory.put(tensor, copy)
