"""The losses whose decompositions differ from eager: they overflow in float16, skip a check, or count unused labels."""

from __future__ import annotations

from typing import Any

import torch

from ingot._compiler.lower.selection import by_elements, checked, slices_at
from ingot._compiler.lower.table import Call, rule
from ingot._compiler.lower.tensor import Number, Tensor, apply, count_of, where

aten = torch.ops.aten
_NONE, _MEAN = 0, 1
_LEAST_LOGARITHM = -100


def _total(x: Tensor) -> Tensor:
    return x.reduce("add", range(x.ndim))


def _reduced(call: Call, losses: Tensor, reduction: int) -> Tensor:
    if reduction == _NONE:
        return losses.reshape(call.shape)
    return _total(losses) / count_of(losses.shape) if reduction == _MEAN else _total(losses)


def _labels(x: Tensor, target: Tensor, weight: Tensor | None, ignored: Number) -> tuple[int, Tensor, Tensor]:
    """The axis of the classes; each label, on that axis and -1 if it is ignored; and its weight."""
    axis = min(x.ndim - 1, 1)
    target = target.to(torch.int64).reshape([*x.shape[:axis], 1, *x.shape[axis + 1 :]])
    used = target.ne(ignored)
    label = where(used, checked(where(used, target, 0), x.shape[axis]), -1)
    weights = used.to(x.widened().dtype) if weight is None else slices_at(weight, 0, label).read(weight).widened()
    return axis, label, weights


@rule(aten.nll_loss_forward, aten.nll_loss2d_forward)
def nll_loss(
    call: Call, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: Number
) -> tuple[Tensor, Tensor]:
    axis, label, weights = _labels(x, target, weight, ignored)
    picked = by_elements(x, axis, label, trusted=True).read(x).widened()
    losses = where(label >= 0, -picked * weights, 0)
    if reduction == _NONE:
        return losses.reshape(call.shape), _total(weights) if x.ndim == 1 else call.graph.full((), 0, call.dtype)
    return _total(losses) / (_total(weights) if reduction == _MEAN else 1), _total(weights)


@rule(aten.nll_loss_backward, aten.nll_loss2d_backward)
def nll_loss_backward(
    call: Call, gradient: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: Number,
    total_weight: Tensor,
) -> Tensor:  # fmt: skip
    axis, label, weights = _labels(x, target, weight, ignored)
    gradient = gradient.widened().reshape(label.shape if reduction == _NONE else ())
    share = gradient / total_weight.widened().reshape(()) if reduction == _MEAN else gradient
    return where(call.graph.index(x.shape, lambda *point: point[axis]).eq(label), -share * weights, 0)


@rule(aten.binary_cross_entropy)
def binary_cross_entropy(
    call: Call, x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = _MEAN
) -> Tensor:
    call.graph.require_equal(count_of(x.shape), count_of(target.shape), "expected a target for each input")
    x, target = x.widened(), target.widened().reshape(x.shape)
    ((x >= 0) & (x <= 1) & (target >= 0) & (target <= 1)).check(1, 2, "expected inputs and targets from 0 to 1")
    against, towards = (each.maximum(_LEAST_LOGARITHM) for each in (apply("log1p", -x), apply("log", x)))
    losses = (target - 1) * against - target * towards
    return _reduced(call, losses if weight is None else losses * weight.to(x.dtype), reduction)


@rule(aten.soft_margin_loss_backward)
def soft_margin_loss_backward(call: Call, gradient: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    odds = apply("exp", -target.widened() * x.widened())
    share = -target.widened() * odds / (1 + odds) * gradient.widened()
    return share / count_of(x.shape) if reduction == _MEAN else share


def _as_rows(x: Tensor) -> Tensor:
    return x.along(2 - x.ndim, 2)


@rule(aten.multi_margin_loss)
def multi_margin_loss(
    call: Call, x: Tensor, target: Tensor, power: Any = 1, margin: Any = 1, weight: Tensor | None = None,
    reduction: int = _MEAN,
) -> Tensor:  # fmt: skip
    x = _as_rows(x).widened()
    (rows, classes), graph = x.shape, call.graph
    label = target.reshape([rows, 1])
    excess = graph.full((), margin, x.dtype) - by_elements(x, 1, label).read(x) + x
    terms = excess if power == 1 else excess * excess
    if weight is not None:
        weight = weight.reshape([classes]).widened()
        terms = terms * slices_at(weight, 0, label).read(weight)
    counted = (excess > 0) & graph.index([classes], lambda i: i).ne(label)
    return _reduced(call, where(counted, terms, 0).reduce("add", [1]) / classes, reduction)


@rule(aten.multilabel_margin_loss_forward)
def multilabel_margin_loss(call: Call, x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    """A row's labels end at its first -1."""
    x, labels = _as_rows(x).widened(), _as_rows(target)
    classes = x.shape[1]
    labels.check(-1, classes, "a label is out of range")
    places = call.graph.index([classes], lambda i: i)
    used = places < where(labels < 0, places, classes).reduce("min", [1], keep=True)
    labels = where(used, labels, -1)
    is_label = labels.along(0, 3).eq(places).to(torch.int32).reduce("max", [1]) > 0
    scores = by_elements(x, 1, labels, trusted=True).read(x)
    by_class: list[Number] = [x.shape[0], 1, classes]
    excess = 1 - scores.along(0, 3) + x.reshape(by_class)
    counted = (excess > 0) & used.along(0, 3) & ~is_label.reshape(by_class)
    losses = where(counted, excess, 0).reduce("add", [1, 2]) / classes
    return _reduced(call, losses, reduction), is_label.reshape(target.shape)
