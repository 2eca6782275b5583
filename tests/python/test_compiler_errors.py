"""What the compiler says when it cannot compile a model."""

import inspect
from unittest import mock

import pytest
import torch
from exporting import dim
from interpreting import compilations

import ingot
from ingot._compiler import _ir
from ingot._compiler.lower.table import TABLE


def model(x):
    y = x.sin() + 1
    z = y.tril()
    return z.cos().sum(0) * x.exp()


def line_of(text, function=model):
    lines, first = inspect.getsourcelines(function)
    return rf"test_compiler_errors.py:{first + next(i for i, line in enumerate(lines) if text in line)}: "


def test_every_unsupported_op_is_listed_with_its_line():
    def unsupported(x):
        a = torch.igamma(x, x)
        b = torch.complex(x, a).sin()
        return b.real

    with pytest.raises(ingot.ExportError) as raised:
        compilations(unsupported, (torch.ones(3),))
    raised.match(line_of("igamma", unsupported) + "aten.igamma.default\n")
    raised.match(line_of("complex", unsupported) + r"aten.sin.default \(on torch.complex64\)")


def test_a_failing_rule_names_its_line():
    with (
        mock.patch.dict(TABLE, {torch.ops.aten.tril: lambda call, x: x.reshape([1, *x.shape])}),
        pytest.raises(
            ingot.ExportError, match=line_of("tril") + "cannot compile aten.tril.default: ValueError: the shape"
        ),
    ):
        compilations(model, (torch.ones(3, 3),))


@pytest.mark.parametrize(("node", "text"), [("sin", "sin"), ("select", "tril"), ("exp", "exp")])
def test_a_failing_pass_names_the_line_that_brings_it_on(monkeypatch, node, text):
    run_passes = _ir.Program.run_passes

    def faulty(program, *args):
        if f" {node}" in str(program):
            raise IndexError("a planted fault")
        return run_passes(program, *args)

    monkeypatch.setattr(_ir.Program, "run_passes", faulty)
    with pytest.raises(ingot.ExportError, match=line_of(text) + f"cannot compile aten.{text}.*a planted fault"):
        compilations(model, (torch.ones(3, 3),))


@pytest.mark.parametrize(
    "mismatched",
    [
        lambda x, y: x.slice_scatter(y),
        lambda x, y: x.index_copy(0, torch.zeros_like(x, dtype=torch.int64), y),
        lambda x, y: x.put(torch.zeros_like(x, dtype=torch.int64), y),
        lambda x, y: x.scatter_add(0, torch.zeros_like(x, dtype=torch.int64), y),
    ],
)
def test_sizes_that_eager_refuses_cannot_be_declared(mismatched):
    with pytest.raises((IndexError, RuntimeError)):
        mismatched(torch.ones(5), torch.ones(4))
    with pytest.raises(ingot.ExportError, match=r"errors.py:\d+: .*inside the declared range"):
        compilations(mismatched, (torch.ones(4), torch.ones(4)), ({0: dim("a", 2, 9)}, {0: dim("b", 2, 9)}))
