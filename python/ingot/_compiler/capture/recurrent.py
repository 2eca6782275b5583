"""`LSTM`, `GRU` and `RNN` over a length that varies: each layer and direction is one loop in the plan."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ingot._compiler.capture import control
from ingot._compiler.capture.recorder import Recorder
from ingot._compiler.kernels.recurrent import gru_cell, lstm_cell
from ingot._compiler.kernels.sizes import require
from ingot._compiler.sizes.exprs import expr_of, symbols_of

aten = torch.ops.aten


def _lstm(given: Tensor, held: Tensor, state: Sequence[Tensor]) -> Sequence[Tensor]:
    return lstm_cell(given, held, state[1])[:2]


_BY_NAME: dict[str, Any] = {
    "lstm": _lstm,
    "gru": lambda given, held, state: gru_cell(given, held, state[0])[:1],
    "rnn_tanh": lambda given, held, state: [(given + held).tanh()],
    "rnn_relu": lambda given, held, state: [(given + held).relu()],
}
CELLS = {key: cell for name, cell in _BY_NAME.items() for key in (getattr(torch, name), getattr(aten, name).input)}


def needs_loop(args: Sequence[Any]) -> bool:
    """Not for a packed sequence, whose fourth argument is its weights, nor under autocast, which casts the whole op."""
    if len(args) != 9 or not isinstance(args[3], bool) or torch.is_autocast_enabled():
        return False
    return bool(symbols_of(expr_of(args[0].shape[int(args[8])])))


def _turn(
    cell: Any, weight: Tensor, bias: Tensor | None, projection: Tensor | None, *tensors: Tensor
) -> tuple[Tensor, ...]:
    *state, given = tensors
    hidden, *rest = cell(given, functional.linear(state[0], weight, bias), state)
    hidden = hidden if projection is None else functional.linear(hidden, projection)
    return hidden, *rest, hidden


def run(
    recorder: Recorder, cell: Any, x: Tensor, start: Any, parameters: Sequence[Tensor], biased: bool, layers: int,
    dropout: float, training: bool, both_ways: bool, batch_first: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    starts, ways = [start] if isinstance(start, Tensor) else start, 1 + both_ways
    x, each, finals = x.transpose(0, 1) if batch_first else x, len(parameters) // (layers * ways), []
    require(x.shape[0] > 0, "a recurrent layer expects a sequence that is not empty")
    for layer in range(layers):
        outputs = []
        for way in range(ways):
            index = layer * ways + way
            weight, recurrent, *others = parameters[index * each : (index + 1) * each]
            biases = others[:2] if biased else (None, None)
            turn = functools.partial(_turn, cell, recurrent, biases[1], others[-1] if each % 2 else None)
            given = functional.linear(x.flip(0) if way else x, weight, biases[0])
            *final, output = control.scan(recorder, turn, [state[index] for state in starts], [given])
            finals.append(final)
            outputs.append(output.flip(0) if way else output)
        x = functional.dropout(torch.cat(outputs, 2), dropout, training and layer < layers - 1)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals))
