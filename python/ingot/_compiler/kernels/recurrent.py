"""`LSTM`, and the fused cells that `LSTMCell` and `GRUCell` call on a GPU, whose last result is for backward."""

from typing import Any

import torch
from torch import Tensor

from ingot._compiler.kernels.registry import decomposes
from ingot._torch.decompositions import lstm_impl

aten = torch.ops.aten


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    gates = gates.to(torch.promote_types(gates.dtype, torch.float32))
    return gates if bias is None else gates + bias


@decomposes(aten._thnn_fused_lstm_cell.default)
def lstm_cell(
    input_gates: Tensor, hidden_gates: Tensor, cx: Tensor, input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    admit, keep, new, show = (_biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)).chunk(4, 1)
    admit, keep, new, show = admit.sigmoid(), keep.sigmoid(), new.tanh(), show.sigmoid()
    cell = keep * cx + admit * new
    return tuple(t.to(cx.dtype) for t in (show * cell.tanh(), cell, torch.cat([admit, keep, new, show], 1)))


@decomposes(aten._thnn_fused_gru_cell.default)
def gru_cell(
    input_gates: Tensor, hidden_gates: Tensor, hx: Tensor, input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    given, held = _biased(input_gates, input_bias).chunk(3, 1), _biased(hidden_gates, hidden_bias).chunk(3, 1)
    reset, keep = (given[0] + held[0]).sigmoid(), (given[1] + held[1]).sigmoid()
    new = (given[2] + reset * held[2]).tanh()
    return tuple(t.to(hx.dtype) for t in (new + keep * (hx - new), torch.cat([reset, keep, new, hx, held[2]], 1)))


@decomposes(aten.lstm.input)
def lstm(sequence: Tensor, start: list[Tensor], *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    """PyTorch's own decomposition leaves an extra axis in the final states, unless the batch is 1."""
    out, hidden, cell = lstm_impl(sequence, start, *rest)
    return out, hidden.reshape(start[0].shape), cell.reshape(start[1].shape)
