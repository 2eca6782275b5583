"""The losses whose decompositions differ from eager: they overflow in float16, skip a check, or count unused labels."""

from __future__ import annotations

from typing import Any

import torch

from ingot._compiler.lower.selection import by_elements, checked, slices_at
from ingot._compiler.lower.table import Call, rule
from ingot._compiler.lower.tensor import Number, Shape, Tensor, apply, count_of, where
from ingot._torch.dispatch import add_meta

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


def _margins(x: Tensor, target: Tensor, margin: Any, weight: Tensor | None) -> tuple[Tensor, Tensor, Any, Tensor]:
    """For each class of each row: its excess, whether that counts, the row's weight, and whether it is the label."""
    x = _as_rows(x).widened()
    (rows, classes), graph = x.shape, x.graph
    label = target.reshape([rows, 1])
    excess = graph.full((), margin, x.dtype) - by_elements(x, 1, label).read(x) + x
    weight = None if weight is None else weight.reshape([classes]).widened()
    is_label = graph.index([classes], lambda i: i).eq(label)
    return excess, (excess > 0) & ~is_label, 1 if weight is None else slices_at(weight, 0, label).read(weight), is_label


def _row_shares(gradient: Tensor, shape: Shape, reduction: int) -> Tensor:
    """Of the gradient, for each term of a row's mean."""
    by_row = gradient.widened().reshape([count_of(gradient.shape), 1])
    return by_row / (count_of(shape) if reduction == _MEAN else shape[1])


@rule(aten.multi_margin_loss)
def multi_margin_loss(
    call: Call, x: Tensor, target: Tensor, power: Any = 1, margin: Any = 1, weight: Tensor | None = None,
    reduction: int = _MEAN,
) -> Tensor:  # fmt: skip
    excess, counted, weights, _ = _margins(x, target, margin, weight)
    terms = (excess if power == 1 else excess * excess) * weights
    return _reduced(call, where(counted, terms, 0).reduce("add", [1]) / excess.shape[1], reduction)


@rule(aten.multi_margin_loss_backward)
def multi_margin_loss_backward(
    call: Call, gradient: Tensor, x: Tensor, target: Tensor, power: Any, margin: Any, weight: Tensor | None = None,
    reduction: int = _MEAN,
) -> Tensor:  # fmt: skip
    excess, counted, weights, is_label = _margins(x, target, margin, weight)
    slopes = where(counted, (x.graph.full((), 1, excess.dtype) if power == 1 else 2 * excess) * weights, 0)
    slopes = where(is_label, -slopes.reduce("add", [1], keep=True), slopes)
    return (slopes * _row_shares(gradient, excess.shape, reduction)).reshape(call.shape)


def _pairs(x: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """By row, place of a label and class: the excess, whether that counts, and whether the class is that label.

    A row's labels end at its first -1.
    """
    x, labels = _as_rows(x).widened(), _as_rows(target)
    classes = x.shape[1]
    labels.check(-1, classes, "a label is out of range")
    places = x.graph.index([classes], lambda i: i)
    used = places < where(labels < 0, places, classes).reduce("min", [1], keep=True)
    labels = where(used, labels, -1)
    names = labels.along(0, 3).eq(places)
    scores = by_elements(x, 1, labels, trusted=True).read(x)
    excess = 1 - scores.along(0, 3) + x.reshape([x.shape[0], 1, classes])
    is_label = names.to(torch.int32).reduce("max", [1], keep=True) > 0
    return excess, (excess > 0) & used.along(0, 3) & ~is_label, names


@rule(aten.multilabel_margin_loss_forward)
def multilabel_margin_loss(call: Call, x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    excess, counted, names = _pairs(x, target)
    losses = where(counted, excess, 0).reduce("add", [1, 2]) / excess.shape[1]
    return _reduced(call, losses, reduction), names.to(torch.int32).reduce("max", [1]).reshape(target.shape)


@rule(aten.multilabel_margin_loss_backward)
def multilabel_margin_loss_backward(
    call: Call, gradient: Tensor, x: Tensor, target: Tensor, reduction: int, is_label: Tensor
) -> Tensor:
    excess, counted, names = _pairs(x, target)
    terms = counted.to(excess.dtype)
    slopes = (terms - where(names, terms.reduce("add", [2], keep=True), 0)).reduce("add", [1])
    return (slopes * _row_shares(gradient, slopes.shape, reduction)).reshape(call.shape)


for _op in (aten.multi_margin_loss_backward, aten.multilabel_margin_loss_backward):
    add_meta(_op.default, lambda gradient, x, *others, **options: x.new_empty(x.shape))
