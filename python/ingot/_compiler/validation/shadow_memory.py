"""The shadow of each float tensor of an eager run, in a wider dtype, and the noise that stands for rounding."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from ingot._compiler.eager import kernels
from ingot._torch.tensors import set_conj

# In 32 bits and more, another order of summation or an approximate instruction costs many units in the last place.
NOISE = {torch.float32: 2.0**-19, torch.float64: 2.0**-30}
# A larger cache or table is not widened as a whole.
LARGE = 64 << 20


def is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def wider(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.to_real().itemsize < 4 else torch.float64


def with_parts(dtype: torch.dtype, real: torch.dtype) -> torch.dtype:
    return real.to_complex() if dtype.is_complex else real


class Noise:
    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._generators: dict[torch.device, torch.Generator] = {}

    def uniform(self, like: torch.Tensor) -> torch.Tensor:
        if like.device not in self._generators:
            self._generators[like.device] = torch.Generator(like.device).manual_seed(self._seed)
        dtype = torch.float64 if like.dtype.to_real() == torch.float64 else torch.float32
        return torch.rand(like.shape, dtype=dtype, device=like.device, generator=self._generators[like.device])

    def rounded(self, x: torch.Tensor, dtype: torch.dtype, exact: torch.Tensor | None = None) -> torch.Tensor:
        """As if rounded to `dtype` some other way. Whole numbers are taken to be exact, where nothing else tells."""
        size = NOISE.get(dtype.to_real()) or torch.finfo(dtype).eps / 2
        exact = x == x.real.round() if exact is None else exact
        return torch.where(exact | ~x.isfinite(), x, x * (1 + size * (2 * self.uniform(x) - 1)))

    def truncated(self, x: torch.Tensor, size: float) -> torch.Tensor:
        """Towards zero, as TF32 is. That also keeps a value inside its range."""
        whole = (x == x.real.round()) & (x.abs() <= 1 / size)
        return torch.where(whole | ~x.isfinite(), x, x * (1 - size * self.uniform(x))).to(x.dtype)


class ShadowMemory:
    """A shadow belongs to a storage, so that views and writes in place are followed."""

    def __init__(self) -> None:
        # For each storage: the dtype that it holds, and its shadow.
        self._shadows: weakref.WeakKeyDictionary[Any, tuple[torch.dtype, torch.Tensor]] = weakref.WeakKeyDictionary()

    def put(self, tensor: torch.Tensor, whole: torch.Tensor) -> None:
        self._shadows[tensor.untyped_storage()] = tensor.dtype.to_real(), whole

    def whole(self, tensor: torch.Tensor) -> torch.Tensor | None:
        if not is_float(tensor) or (found := self._shadows.get(tensor.untyped_storage())) is None:
            return None
        held, dtype = found[0], tensor.dtype.to_real()
        if len(found[1]) != tensor.untyped_storage().nbytes() // held.itemsize:
            return None
        return found[1] if held == dtype else kernels.whole(found[1].to(held)).view(dtype)

    def writable(self, tensor: torch.Tensor) -> torch.Tensor:
        if (shadow := self.whole(tensor)) is None:
            shadow = kernels.whole(tensor)
            shadow = shadow.to(shadow.dtype if shadow.nbytes > LARGE else wider(shadow.dtype), copy=True)
        self.put(tensor, shadow)
        return kernels.placed(shadow, tensor)

    def value(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout != torch.strided or (shadow := self.whole(tensor)) is None:
            return tensor
        view = kernels.placed(shadow, tensor)
        set_conj(view, tensor.is_conj())
        return view

    def keep(self, tensor: torch.Tensor, shadow: torch.Tensor) -> None:
        """Gives a new tensor its shadow."""
        shadow = shadow.to(with_parts(tensor.dtype, wider(tensor.dtype)))
        memory, count = kernels.whole(shadow), len(kernels.whole(tensor))
        if (shadow.stride(), shadow.storage_offset(), len(memory)) != (tensor.stride(), tensor.storage_offset(), count):
            kernels.placed(memory := memory.new_zeros(count), tensor).copy_(shadow)
        self.put(tensor, memory)
