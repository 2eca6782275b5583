"""Decode attention over a paged KV cache, for a batch of requests."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from ingot._custom.op import op
from ingot.ops import _arguments as check
from ingot.ops import _tables
from ingot.ops._arguments import PagedCache
from ingot.ops._attention import LEAST_KEYS, MAX_HEAD, attend, spare_places

__all__ = ["BatchDecodeWithPagedKVCacheWrapper"]

_NAME = "BatchDecodeWithPagedKVCacheWrapper"
_PLAN, _RUN = f"{_NAME}.plan", f"{_NAME}.run"
_WIDE = {"float16": torch.float16, "half": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}
_CACHED = _WIDE | {"float8_e4m3fn": torch.float8_e4m3fn, "float8_e5m2": torch.float8_e5m2}

DType = str | torch.dtype | None


@op("ingot::paged_decode", host=("plan",))
def _decode(
    q: Tensor, cache: Tensor, values: Tensor | None, indptr: Tensor, indices: Tensor, last: Tensor, plan: Tensor | None,
    by_head: bool, split: bool, window: int, scale: float, cap: float | None, v_scale: float, dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    k, v = check.cache_views(_RUN, cache, values, by_head)
    if plan is not None and not check.is_traced():
        pages, longest = plan.tolist()
        if pages > k.shape[0]:
            raise ValueError(f"{_RUN}: the plan uses page {pages - 1}, but the cache has {k.shape[0]} pages")
        split = split and longest > LEAST_KEYS
    spare = spare_places(k.shape[2], indices.shape[0] * k.shape[1]) if split else 0
    out, lse = _results(q, dtype)
    tables = (indptr.contiguous(), indices.contiguous(), last.contiguous())
    attend(q, k, v, tables, out, lse, spare=spare, window=window, scale=scale, cap=cap, v_scale=v_scale)
    return out, lse


def _results(q: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape, dtype=dtype), q.new_empty(q.shape[:2], dtype=torch.float32)


_decode.register_fake(lambda q, *rest: _results(q, rest[-1]))


def _dtype(name: str, value: DType, allowed: dict[str, torch.dtype]) -> torch.dtype:
    found = allowed.get(value) if isinstance(value, str) else value
    if found is None or found not in list(allowed.values()):
        raise NotImplementedError(f"{_PLAN}: {name} is not supported: expected one of {list(allowed)}, got {value!r}")
    return found


@dataclasses.dataclass(frozen=True)
class _Problem:
    qo_heads: int
    kv_heads: int
    head_dim: int
    page_size: int
    q_dtype: torch.dtype
    kv_dtype: torch.dtype
    o_dtype: torch.dtype
    window: int
    scale: float
    cap: float | None
    split: bool


class BatchDecodeWithPagedKVCacheWrapper:
    """`plan` takes a page table, and `run` then attends to it once for each layer.

    Only the device of `float_workspace_buffer` is used: partial results are ordinary temporaries, which a compiler can
    place. Tensor cores are used for 16-bit queries whatever `use_tensor_cores` says. With `use_cuda_graph`, `plan`
    copies the tables into the three buffers, so a captured `run` follows every later plan.
    """

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        use_tensor_cores: bool = False,
        paged_kv_indptr_buffer: Tensor | None = None,
        paged_kv_indices_buffer: Tensor | None = None,
        paged_kv_last_page_len_buffer: Tensor | None = None,
        backend: str = "auto",
        jit_args: list[Any] | None = None,
    ) -> None:
        check.refuse(_NAME, backend=(backend, "auto"), jit_args=(jit_args, None))
        self.device = float_workspace_buffer.device
        self.use_tensor_cores = use_tensor_cores
        self.is_cuda_graph_enabled = use_cuda_graph
        self._by_head = check.heads_first(_NAME, kv_layout)
        buffers = (paged_kv_indptr_buffer, paged_kv_indices_buffer, paged_kv_last_page_len_buffer)
        self._tables = _tables.graph_buffers(_NAME, buffers, use_cuda_graph, self.device)
        self._problem: _Problem | None = None
        # On the host: the pages that the cache must have, and the most keys that a query sees. As numbers they would
        # become constants of a compiled graph, and each new plan would compile it again.
        self._plan_info: Tensor | None = None

    def plan(
        self,
        indptr: Tensor,
        indices: Tensor,
        last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        pos_encoding_mode: str = "NONE",
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        q_data_type: DType = "float16",
        kv_data_type: DType = None,
        *,
        o_data_type: DType = None,
        data_type: DType = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        non_blocking: bool = True,
        block_tables: Tensor | None = None,
        seq_lens: Tensor | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        window_right: int = 0,
        q_len_per_req: int = 1,
    ) -> None:
        """Sequence b has the pages `indices[indptr[b]:indptr[b + 1]]`, and `last_page_len[b]` tokens in the last.

        It reads the tables on the host to check them. In compiled or exported code, the kernels check them instead.
        """
        check.refuse(
            _PLAN, pos_encoding_mode=(pos_encoding_mode, "NONE"), rope_scale=(rope_scale, None),
            rope_theta=(rope_theta, None), block_tables=(block_tables, None), seq_lens=(seq_lens, None),
            fixed_split_size=(fixed_split_size, None), window_right=(window_right, 0), q_len_per_req=(q_len_per_req, 1),
        )  # fmt: skip
        if num_kv_heads < 1 or num_qo_heads < 1 or num_qo_heads % num_kv_heads:
            got = f"{num_qo_heads} and {num_kv_heads}"
            raise ValueError(f"{_PLAN}: expected num_qo_heads to be a multiple of num_kv_heads, got {got}")
        if not 1 <= head_dim <= MAX_HEAD:
            raise ValueError(f"{_PLAN}: expected head_dim from 1 to {MAX_HEAD}, got {head_dim}")
        for name, value, least in (
            ("page_size", page_size, 1), ("window_left", window_left, -1), ("logits_soft_cap", logits_soft_cap or 0, 0)
        ):  # fmt: skip
            if not value >= least:
                raise ValueError(f"{_PLAN}: expected {name} to be at least {least}, got {value}")
        q_dtype = _dtype("q_data_type", q_data_type or data_type, _WIDE)
        problem = _Problem(
            num_qo_heads, num_kv_heads, head_dim, page_size, q_dtype,
            _dtype("kv_data_type", kv_data_type or data_type or q_dtype, _CACHED),
            _dtype("o_data_type", o_data_type or q_dtype, _WIDE), window_left,
            head_dim**-0.5 if sm_scale is None else sm_scale, logits_soft_cap or None, not disable_split_kv,
        )  # fmt: skip
        tables = (indptr, indices, last_page_len)
        _tables.check_shapes(_PLAN, tables)
        info = None if check.is_traced() else _tables.summary(_PLAN, tables, page_size, window_left)
        if self.is_cuda_graph_enabled and self._tables is not None:
            _tables.copy(_PLAN, self._tables, tables, non_blocking)
        else:
            self._tables = _tables.moved(tables, self.device, non_blocking)
        self._problem, self._plan_info = problem, info

    def run(
        self,
        q: Tensor,
        paged_kv_cache: PagedCache,
        *,
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
        window_left: int | None = None,
        sinks: Tensor | None = None,
        q_len_per_req: int | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        kv_cache_sf: PagedCache | None = None,
    ) -> Any:
        """Attention for `q` of [batch, num_qo_heads, head_dim]; with `return_lse`, its base-2 log-sum-exp too."""
        problem, tables = self._problem, self._tables
        if problem is None or tables is None:
            raise RuntimeError(f"{_RUN}: expected plan() to have been called first")
        check.refuse(
            _RUN, enable_pdl=(bool(enable_pdl), False), sinks=(sinks, None), q_len_per_req=(q_len_per_req or 1, 1),
            skip_softmax_threshold_scale_factor=(skip_softmax_threshold_scale_factor, None),
            kv_cache_sf=(kv_cache_sf, None),
        )  # fmt: skip
        if window_left is not None and window_left != problem.window:
            raise ValueError(f"{_RUN}: expected window_left to be the plan's {problem.window}, got {window_left}")
        cache, values = check.cache_tensors(_RUN, paged_kv_cache)
        self._check(problem, tables[2], q, check.cache_views(_RUN, cache, values, self._by_head)[0], out, lse)
        scale = problem.scale * (1.0 if q_scale is None else q_scale) * (1.0 if k_scale is None else k_scale)
        # What a captured launch took from one plan's numbers would not hold for the next.
        plan = None if self.is_cuda_graph_enabled else self._plan_info
        result, sums = _decode(
            q, cache, values, *tables, plan, self._by_head, problem.split, problem.window, scale, problem.cap,
            1.0 if v_scale is None else 1.0 * v_scale, problem.o_dtype,
        )  # fmt: skip
        result = result if out is None else out.copy_(result)
        sums = sums if lse is None else lse.copy_(sums)
        return (result, sums) if return_lse else result

    @staticmethod
    def _check(problem: _Problem, last: Tensor, q: Tensor, k: Tensor, out: Tensor | None, lse: Tensor | None) -> None:
        check.expect_shape(_RUN, "q", q, [last.shape[0], problem.qo_heads, problem.head_dim])
        check.expect_dtype(_RUN, "q, by the plan's q_data_type,", q, problem.q_dtype)
        check.expect_dtype(_RUN, "the cache, by the plan's kv_data_type,", k, problem.kv_dtype)
        planned = ["pages", problem.page_size, problem.kv_heads, problem.head_dim]
        check.expect_shape(_RUN, "a cache, taken as pages, slots, heads and channels,", k, planned)
        check.expect_device(_RUN, last.device, q=q, paged_kv_cache=k, out=out, lse=lse)
        if out is not None:
            check.expect_shape(_RUN, "out", out, q.shape)
            check.expect_dtype(_RUN, "out", out, problem.o_dtype)
        if lse is not None:
            check.expect_shape(_RUN, "lse", lse, q.shape[:2])
            check.expect_dtype(_RUN, "lse", lse, torch.float32)
