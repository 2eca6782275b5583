"""The ops behind the sampling functions: checks, random keys, and the launches."""

from typing import Any

import torch
from torch import Tensor

from ingot._compiler.kernels.sizes import Size, cdiv, dense, known
from ingot._compiler.triton.anywhere import launch
from ingot._custom.op import op
from ingot.ops import _arguments as check
from ingot.ops._cutoffs import cut_rows
from ingot.ops._draws import draw_tokens

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_MAX_BLOCK = 4096


def _rows(where: str, x: Tensor, logits: bool, top_k: Size) -> tuple[Tensor, dict[str, int]]:
    """`x` with dense rows, and how a program reads one."""
    name = "logits" if logits else "probs"
    check.expect_shape(where, name, x, ["batch", "vocabulary"])
    check.expect_dtype(where, name, x, *_FLOATS)
    if x.shape[1] == 0:
        raise ValueError(f"{where}: expected {name} with at least one column, got shape {list(x.shape)}")
    block = min(check.block_over(x.shape[1], 32), _MAX_BLOCK)
    # Among 4,096 lanes, one has three of the top 128 in 2% of rows, and six of the top 1,000 in 0.1%.
    kept = 5 if top_k is not None and known(32 * top_k > _MAX_BLOCK) else 2
    tiling = {"BLOCK": block, "KEPT": kept, "num_warps": max(block // 256, 1)}
    return x if known(x.stride(1) == 1) else dense(x), tiling


def _setting(where: str, name: str, each: Tensor | None, common: Any, count: Size, device: torch.device) -> Any:
    """What the kernel takes for a threshold: a dense tensor of one for each result, a number, or None."""
    if each is None:
        if name != "top_k" and common is not None and not 0 <= common <= 1:
            raise ValueError(f"{where}: expected {name} from 0 to 1, got {common}")
        return common
    check.expect_dtype(
        where, name, each, *((torch.int32, torch.int64) if name == "top_k" else (*_FLOATS, torch.double))
    )
    each = each.expand(count) if each.dim() == 0 else each
    check.expect_shape(where, name, each, [count])
    return dense(each.to(device))


def _key(where: str, name: str, each: Tensor | None, common: Any, count: Size, device: torch.device) -> tuple[Any, Any]:
    """A seed or an offset, and how far apart those of neighbouring results are."""
    if each is None:
        return common, 0
    check.expect_dtype(where, name, each, torch.int64, torch.uint64)
    check.expect_device(where, device, **{name: each})
    if each.dim() == 0 or (each.dim() == 1 and known(each.shape[0] == 1)):
        return each, 0
    check.expect_shape(where, name, each, [count])
    return each, each.stride(0)


@op("ingot::random_key")
def random_key(like: Tensor, generator: torch.Generator | None) -> Tensor:
    """A seed, on the device of `like`. PyTorch's own draw is one that a CUDA graph renews at each replay."""
    if generator is None:
        return torch.randint(2**62, (1,), device=like.device)
    return torch.randint(2**62, (1,), generator=generator, device=generator.device).to(like.device)


@op("ingot::sample")
def sample(
    x: Tensor, indices: Tensor | None, top_ks: Tensor | None, top_k: int | None, top_ps: Tensor | None,
    top_p: float | None, min_ps: Tensor | None, min_p: float | None, seeds: Tensor | None, seed: int | None,
    offsets: Tensor | None, offset: int | None, logits: bool, joint: bool, check_nan: bool,
    return_valid: bool, where: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    x, tiling = _rows(where, x, logits, top_k)
    if indices is not None:
        indices = check.index_vector(where, "indices", indices, "batch", x.device)
    if check_nan and x.isnan().any().item():
        raise ValueError(f"{where}: the input contains NaN")
    out, valid = _samples(x, indices)
    place = (out.shape[0], x.device)
    key, key_step = _key(where, "seed", seeds, seed, *place)
    counter, counter_step = _key(where, "offset", offsets, offset, *place)
    launch(
        draw_tokens, (out.shape[0],), x, indices, out, valid, _setting(where, "top_k", top_ks, top_k, *place),
        _setting(where, "top_p", top_ps, top_p, *place), _setting(where, "min_p", min_ps, min_p, *place),
        key, counter, key_step, counter_step, x.shape[0], x.stride(0), x.shape[1],
        LOGITS=logits, JOINT=joint, RETURN_VALID=return_valid,
        DEPTH=check.block_over(cdiv(x.shape[1], tiling["BLOCK"]), 2), **tiling, **check.ASSERTING,
    )  # fmt: skip
    return out, valid


def _samples(x: Tensor, indices: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    shape, dtype = (x.shape[:1], torch.int32) if indices is None else (indices.shape[:1], indices.dtype)
    return x.new_empty(shape, dtype=dtype), x.new_empty(shape, dtype=torch.bool)


@op("ingot::cut_rows")
def cut(
    x: Tensor, limits: Tensor | None, top_k: int | None, top_p: float | None, by_mass: bool, logits: bool, where: str
) -> Tensor:
    x, tiling = _rows(where, x, logits, top_k)
    name, common = ("top_p", top_p) if by_mass else ("top_k", top_k)
    limit = _setting(where, name, limits, common, x.shape[0], x.device)
    out = _cut(x, limits, top_k, top_p, by_mass)
    launch(
        cut_rows, (x.shape[0],), x, out, limit, x.stride(0), x.shape[1], BY_MASS=by_mass, LOGITS=logits,
        **tiling, **check.ASSERTING,
    )  # fmt: skip
    return out


def _cut(x: Tensor, limits: Any, top_k: Any, top_p: Any, by_mass: bool, *rest: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.float32 if by_mass else x.dtype)


random_key.register_fake(lambda like, generator: like.new_empty(1, dtype=torch.int64))
sample.register_fake(_samples)
cut.register_fake(_cut)
