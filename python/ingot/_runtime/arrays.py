"""What the C++ binding needs to know of each array library."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ingot.errors import InputError

Sizes = tuple[int, ...]

_PIECE_BYTES = 4 << 20


class Library:
    """Any library that speaks DLPack. On a GPU its arrays are exchanged on the default stream."""

    #: The capsule of DLPack's C exchange API, which spares `capsule` and `current_stream`.
    exchange: object = None
    #: Makes an array on the device from sizes, row-major strides and a result of `dtype`.
    empty: Callable[[Sizes, Sizes, Any], Any] | None = None
    is_neg: Callable[[Any], bool] | None = None
    is_conj: Callable[[Any], bool] | None = None
    mark_written: Callable[[tuple[Any, ...]], None] | None = None

    def __init__(self, name: str) -> None:
        self.name = name

    def capsule(self, array: Any) -> object:
        try:
            return array.__dlpack__(max_version=(1, 1))
        except TypeError:
            return array.__dlpack__()

    def dtype(self, name: str) -> Any:
        return None

    def wrap(self, array: Any) -> Any:
        """An array of this library that shares the memory of a DLPack array; that array itself if it has no way."""
        module = sys.modules.get("jax.numpy" if self.name in ("jax", "jaxlib") else self.name)
        from_dlpack = getattr(module, "from_dlpack", None)
        return array if from_dlpack is None else from_dlpack(array)

    def host_pieces(self, array: Any) -> Iterator[Any]:
        """Row-major arrays in host memory that hold the array's elements in order, where the library can make them."""
        yield array

    def current_stream(self) -> int:
        return 0

    def working_on(self, stream: int) -> AbstractContextManager[Any]:
        """Sends the library's work to a stream."""
        return nullcontext()


class NumPy(Library):
    def __init__(self, on_gpu: bool) -> None:
        import numpy

        super().__init__("NumPy")
        self._numpy = numpy
        self._on_gpu = on_gpu
        if not on_gpu:
            self.empty = lambda sizes, _strides, dtype: numpy.empty(sizes, dtype)

    def dtype(self, name: str) -> Any:
        return None if name.startswith(("bfloat", "float8")) else self._numpy.dtype(name)

    def wrap(self, array: Any) -> Any:
        return array if self._on_gpu else self._numpy.from_dlpack(array)


class Torch(Library):
    def __init__(self, on_gpu: bool, index: int) -> None:
        import torch

        from ingot._torch import loading

        super().__init__("PyTorch")
        self._torch = torch
        self._device = torch.device("cuda", index) if on_gpu else torch.device("cpu")
        self.exchange = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
        self.is_neg = torch.Tensor.is_neg
        self.is_conj = torch.Tensor.is_conj
        self.mark_written = loading.increment_version
        self._empty_on_current_device = loading.allocator(self._device.type) or self._empty_anywhere
        one_device = not on_gpu or torch.cuda.device_count() == 1
        self.empty = self._empty_on_current_device if one_device else self._empty_on_one_of_many

    def _empty_anywhere(self, sizes: Sizes, strides: Sizes, dtype: Any) -> Any:
        return self._torch.empty_strided(sizes, strides, dtype=dtype, device=self._device)

    def _empty_on_one_of_many(self, sizes: Sizes, strides: Sizes, dtype: Any) -> Any:
        if self._torch.cuda.current_device() == self._device.index:
            return self._empty_on_current_device(sizes, strides, dtype)
        return self._empty_anywhere(sizes, strides, dtype)

    def capsule(self, array: Any) -> object:
        return self._torch.utils.dlpack.to_dlpack(array)

    def dtype(self, name: str) -> Any:
        return getattr(self._torch, name)

    def wrap(self, array: Any) -> Any:
        # A bare capsule, as the memory is already in the order of PyTorch's stream.
        return self._torch.from_dlpack(array.__dlpack__(stream=-1))

    def resolve(self, tensor: Any) -> Any:
        return tensor.detach().resolve_conj().resolve_neg()

    def host_pieces(self, array: Any) -> Iterator[Any]:
        if array.nbytes <= _PIECE_BYTES:
            piece = self.resolve(array).contiguous()
            if piece.is_cuda:
                # PyTorch reuses pinned memory, whereas each pageable piece would be new pages, and a slower copy.
                piece = self._torch.empty(piece.shape, dtype=piece.dtype, device="cpu", pin_memory=True).copy_(piece)
            yield piece.cpu()
            return
        rows = _PIECE_BYTES // (array.nbytes // len(array))
        for part in array.detach().split(rows) if rows else array.detach():
            yield from self.host_pieces(part)

    def draw_seed(self) -> int:
        if self._device.type != "cpu" and self._torch.cuda.is_current_stream_capturing():
            raise InputError(
                "the model draws random numbers, and every replay of the graph being captured would repeat them: "
                "call it outside the capture"
            )
        return int(self._torch.empty((), dtype=self._torch.int64, device="cpu").random_())

    def current_stream(self) -> int:
        return self._torch.cuda.current_stream(self._device).cuda_stream

    def working_on(self, stream: int) -> AbstractContextManager[Any]:
        if self._device.type == "cpu" or stream == self.current_stream():
            return nullcontext()
        cuda = self._torch.cuda
        return cuda.stream(cuda.ExternalStream(stream, self._device) if stream else cuda.default_stream(self._device))


def library_of(array_type: type, on_gpu: bool, index: int) -> Library | None:
    """The library of a type of array, for a model on the given device. None when the type is no array."""
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch is not None and issubclass(array_type, torch.Tensor):
        # A subclass with its own dispatch, such as DTensor, does not keep its values where DLPack would look.
        plain = array_type.__torch_dispatch__ is torch.Tensor.__torch_dispatch__  # type: ignore[attr-defined]
        return Torch(on_gpu, index) if plain else None
    if numpy is not None and issubclass(array_type, numpy.ndarray):
        return NumPy(on_gpu)
    # NumPy's scalars are numbers, though later versions give them DLPack too.
    if hasattr(array_type, "__dlpack__") and not (numpy is not None and issubclass(array_type, numpy.generic)):
        return Library(array_type.__module__.partition(".")[0])
    return None


def fallback_type() -> type:
    """The type of results when no argument is an array."""
    if (torch := sys.modules.get("torch")) is not None:
        return torch.Tensor
    import numpy

    return numpy.ndarray


def plain_scalar(value: object) -> bool | int | float | None:
    """The Python number for a NumPy scalar, or None for anything else."""
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(value, (numpy.bool_, numpy.integer, numpy.floating)):
        return float(value) if isinstance(value, numpy.floating) else value.item()
    return None
