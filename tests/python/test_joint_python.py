"""A compiled step follows the Python values that eager mode would read, and repeats what it would change."""

import argparse
import collections
import contextvars
import dataclasses
import fractions
import functools
import logging
import os
import random
import sys
import threading
import time
import types

import numpy as np
import pytest
import torch
from torch import nn
from training import Watch

import ingot
import ingot.joint

X = torch.arange(1.0, 5.0)


class Model(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.weight, self.head, self.factor = nn.Parameter(torch.ones(4)), nn.Identity(), factor

    def forward(self, x):
        return (self.head(x * self.weight) * self.factor(self)).sum()


class Schedule:
    rate = 1.0

    def __init__(self):
        self._value, self.epoch = 1.0, 0

    value = property(lambda self: self._value)

    def __call__(self):
        return self.rate


class Slotted:
    __slots__ = ("value",)


class Renaming:
    def __getattribute__(self, name):
        return object.__getattribute__(self, "other" if name == "value" else name)


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: float


def holding(factor, **attributes):
    vars(model := Model(factor)).update(attributes)
    return model


def in_a_module(source):
    exec(source, vars(module := types.ModuleType("settings")))
    return module


def with_value(made, name="value"):
    setattr(made, name, 1.0)
    return made


def attribute(factor, start, change):
    """The model keeps `start()` as `kept`."""

    def make():
        model = holding(lambda m: factor(m.kept), kept=start())
        return model, lambda: change(model.kept)

    return make


def replaced(factor, before, after):
    def make():
        model = holding(lambda m: factor(m.kept), kept=before)
        return model, lambda: setattr(model, "kept", after)

    return make


def of_model(factor, change):
    return lambda: (model := holding(factor, a_0=1.0), lambda: change(model))


def scoped(source, change):
    return lambda: (Model((module := in_a_module(source)).factor), lambda: change(module))


def a_closure():
    value = 1.0

    def change():
        nonlocal value
        value = 3.0

    return Model(lambda m: value), change


def a_class():
    class Base:
        value = 1.0

    class Derived(Base):
        pass

    return holding(lambda m: m.kept.value, kept=Derived()), lambda: setattr(Derived, "value", 3.0)


def a_method():
    class Own(Schedule):
        def __call__(self):
            return super().__call__()

    return holding(lambda m: m.kept(), kept=Own()), lambda: setattr(Own, "__call__", lambda self: 3.0)


def a_singleton():
    settings = functools.cache(lambda: Schedule())
    return Model(lambda m: settings().value), lambda: setattr(settings(), "_value", 3.0)


def a_scheduler():
    optimiser = torch.optim.SGD([torch.zeros(1)], 1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.5)
    return Model(lambda m: scheduler.get_last_lr()[0]), lambda: (optimiser.step(), scheduler.step())


def set_value(kept):
    kept.value = 3.0


READS = {
    "property": attribute(lambda s: s.value, Schedule, lambda s: setattr(s, "_value", 3.0)),
    "class default": attribute(lambda s: s(), Schedule, lambda s: setattr(s, "rate", 3.0)),
    "slot": attribute(lambda s: s.value, lambda: with_value(Slotted()), set_value),
    "renamed": attribute(lambda s: s.value, lambda: with_value(Renaming(), "other"), lambda s: setattr(s, "other", 3)),
    "namespace": attribute(lambda s: s.value, lambda: types.SimpleNamespace(value=1), set_value),
    "missing": attribute(lambda s: getattr(s, "value", 1), types.SimpleNamespace, set_value),
    "vars": attribute(lambda s: sum(vars(s).values()), lambda: argparse.Namespace(value=1), set_value),
    "thread's": attribute(lambda s: s.value, lambda: with_value(threading.local()), set_value),
    "variable": attribute(lambda v: v.get(), lambda: contextvars.ContextVar("v", default=1), lambda v: v.set(3)),
    "nested": attribute(lambda d: d["a"][0], lambda: {"a": [1]}, lambda d: d["a"].insert(0, 3)),
    "new key": attribute(lambda d: d.get("a", 1), dict, lambda d: d.update(a=3)),
    "long list": attribute(sum, lambda: [0] * 5000, lambda items: items.__setitem__(4000, 3)),
    "set": attribute(len, lambda: {1}, lambda items: items.add(2)),
    "deque": attribute(sum, lambda: collections.deque([1], 1), lambda items: items.append(3)),
    "array": attribute(torch.from_numpy, lambda: np.ones(4, "float32"), lambda a: a.fill(3)),
    "tensor in a list": attribute(lambda t: t[0], lambda: [X.clone()], lambda t: t.__setitem__(0, X * 3)),
    "tensor in a tuple": attribute(lambda t: t[0][0], lambda: ((X.clone(),),), lambda t: t[0][0].mul_(3)),
    "partial": attribute(
        lambda p: p(), lambda: functools.partial(torch.add, X, other=1), lambda p: p.keywords.update(other=3)
    ),
    "record": replaced(lambda c: c.value, Frozen(1.0), Frozen(3.0)),
    "fraction": replaced(float, fractions.Fraction(1), fractions.Fraction(3)),
    "sign of zero": replaced(lambda zero: (X * zero).reciprocal().sign(), 0.0, -0.0),
    "function": replaced(lambda f: f(X), torch.sin, torch.cos),
    "computed name": of_model(lambda m: getattr(m, f"a_{0}"), lambda m: setattr(m, "a_0", 3.0)),
    "parameter's flag": lambda: (
        m := Model(lambda m: getattr(m.weight, "value", 5)),
        with_value(m.weight) is None or (lambda: set_value(m.weight)),
    ),
    "forward": of_model(lambda m: 1, lambda m: setattr(m.head, "forward", torch.neg)),
    "forward hook": of_model(lambda m: 1, lambda m: m.head.register_forward_hook(lambda _, x, y: -y)),
    "backward hook": of_model(lambda m: 1, lambda m: m.head.register_full_backward_hook(lambda _, g, __: (-g[0],))),
    "global": scoped("v = 1\nfactor = lambda m: v", lambda s: setattr(s, "v", 3)),
    "global tensor": scoped("import torch\nv = torch.ones(4)\nfactor = lambda m: v", lambda s: setattr(s, "v", X)),
    "globals()": scoped("v = 1\nfactor = lambda m: globals()['v']", lambda s: setattr(s, "v", 3)),
    "helper": scoped("h = lambda: 1\nfactor = lambda m: h()", lambda s: setattr(s, "h", lambda: 3)),
    "default": scoped("def factor(m, v=1): return v", lambda s: setattr(s.factor, "__defaults__", (3,))),
    "module": attribute(lambda s: s.value, lambda: in_a_module("value = 1"), set_value),
    "closure": a_closure,
    "class": a_class,
    "method": a_method,
    "singleton": a_singleton,
    "scheduler": a_scheduler,
}


def step(call, model):
    model.zero_grad()
    (loss := call(X)).backward()
    return loss.item(), model.weight.grad.tolist()


@pytest.mark.parametrize("name", READS)
def test_a_changed_value_is_followed(name):
    model, change = READS[name]()
    compiled = ingot.joint.compile(model, (X,))
    assert step(compiled, model) == (before := step(model, model))
    change()
    assert step(compiled, model) == step(model, model) != before


def test_the_environment_and_pytorchs_switches_are_followed(monkeypatch):
    model = Model(lambda m: int(os.getenv("INGOT_TEST_GAIN", "1")) * torch.ones(1).element_size())
    compiled = ingot.joint.compile(model, (X,))
    monkeypatch.setenv("INGOT_TEST_GAIN", "3")
    assert compiled(X) == 120
    torch.set_default_dtype(torch.float64)
    try:
        assert compiled(X) == 240
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_function_that_replaces_one_of_pytorchs_is_followed(monkeypatch):
    model = Model(lambda m: torch.nn.functional.relu(X))
    compiled = ingot.joint.compile(model, (X,))
    monkeypatch.setattr(torch.nn.functional, "relu", torch.square)
    assert compiled(X) == model(X) == 100


def test_a_cached_function_is_followed_though_it_did_not_run():
    scope = in_a_module("import functools\nGAIN = 1\ngain = functools.cache(lambda: GAIN)")
    model = Model(lambda m: scope.gain())
    assert model(X) == (compiled := ingot.joint.compile(model, (X,)))(X) == 10
    scope.GAIN = 3
    scope.gain.cache_clear()
    assert compiled(X) == 30


def test_what_is_unread_or_equal_compiles_nothing():
    scope = in_a_module(
        "TABLE = {'gain': 2, 'step': 0}\nstep = 0\ndef gain(loud):\n if loud:\n  print(step)\n return TABLE['gain']"
    )
    model = holding(lambda m: m.kept.value * m.config.value * m.masks[0] * scope.gain(False), kept=Schedule(), epoch=0)
    model.config, model.masks, watch = Frozen(2.0), [X], Watch()
    compiled = ingot.joint.compile(model, (X,), [watch])
    for epoch in range(3):
        model.epoch = model.kept.epoch = scope.step = scope.TABLE["step"] = epoch
        model.config, model.kept._value, model.masks = Frozen(float("2")), float("1"), [X + epoch]
        assert step(compiled, model) == step(model, model)
    assert len(watch.graphs) == 1


def test_a_flag_that_changes_back_compiles_twice_and_a_schedule_is_refused():
    model, watch = holding(lambda m: m.gain, gain=0), Watch()
    compiled = ingot.joint.compile(model, (X,), [watch])
    for model.gain in [1, 0] * 20:
        assert compiled(X) == 10 * model.gain
    assert len(watch.graphs) == 2
    compiled._changes, model.gain = 32, 7
    with pytest.raises(ingot.InputError, match="another gain: expected 0, got 7"):
        compiled(X)


def counts(m):
    m.calls += 2
    m.stats["calls"] += 1
    m.log.append((m.weight * 2).detach())
    m.flag = True
    logging.getLogger("model").warning("a handler's records are no state of the model")
    return 1


def warms_up(m):
    m.calls += 1
    return min(m.calls, 3)


def stores(m):
    m.last = (m.weight * X).sum()
    m.stats["parts"] = [m.weight.exp(), {"n": 3}]
    m.record = Frozen(m.weight.detach() + 1)
    return 1


def recurs(m):
    m.log.append(m.state[0])
    m.state = (m.state[0] * 0.5 + m.weight.detach(), m.state[1] + 1)
    return m.state[0] * m.state[1]


def initialises(m):
    if m.last is None:
        m.last, m.record = torch.arange(4.0), functools.partial(max, 2)
    return m.last * m.record(1)


@pytest.mark.parametrize(("factor", "traces"), [(counts, 1), (warms_up, 4), (stores, 1), (recurs, 1), (initialises, 2)])
def test_what_forward_changes_is_repeated(factor, traces):
    def history(watch):
        model = holding(
            factor, calls=0, stats={"calls": 0}, log=[], last=None, flag=False, state=(X, X + 1), record=None
        )
        call, found = ingot.joint.compile(model, (X,), [watch]) if watch else model, []
        assert (model.calls, model.log, model.last) == (0, [], None)
        for _ in range(4):
            model.flag = False
            loss = call(X) + (model.last.sum() if model.last is not None else 0)
            found += [loss, torch.autograd.grad(loss, model.weight), model.calls, model.flag, dict(model.stats)]
            found += [getattr(model.record, "value", 0)]
        return found, model.log

    torch.testing.assert_close(history(watch := Watch()), history(None), rtol=0, atol=0)
    assert len(watch.graphs) == traces


def test_a_cached_tensor_that_is_written_is_followed():
    (table := functools.cache(lambda: torch.ones(4)))()
    compiled = ingot.joint.compile(model := Model(lambda m: table()), (X,), passes=["ingot"])
    table().mul_(3)
    assert step(compiled, model) == step(model, model)


def test_a_store_of_the_same_value_is_not_lost():
    model = holding(lambda m: setattr(m, "dirty", True) or 1, dirty=True)
    compiled = ingot.joint.compile(model, (X,))
    model.dirty = False
    compiled(X)
    assert model.dirty


def test_a_value_that_backward_reads_must_not_change_after_forward():
    model = holding(lambda m: 1, gain=1.0)
    model.head.register_full_backward_hook(lambda _, g, __: (g[0] * model.gain,))
    loss = ingot.joint.compile(model, (X,))(X)
    model.gain = 2.0
    with pytest.raises(ingot.InputError, match=r"since forward, gain: expected 1\.0, got 2\.0"):
        loss.backward()


def logs_in_backward(m):
    (gain := m.weight * 1).register_hook(lambda gradient: m.log.append(gradient))
    return gain


@pytest.mark.parametrize(
    ("factor", "message"),
    [
        (lambda m: random.random(), "Python's or NumPy's random numbers"),
        (lambda m: np.random.rand(), "Python's or NumPy's random numbers"),
        (lambda m: time.time(), r"calls time\(\)"),
        (lambda m: next(m.values), "iterator 'values'"),
        (lambda m: setattr(m.weight, "data", m.weight.data * 2), r"python.py:\d+: .*assigns to a tensor's data"),
        (lambda m: 1 if m.weight.grad is None else 2, "looks at a tensor's grad"),
        (lambda m: setattr(m.weight, "seen", True) or 1, r"changes weight\.seen"),
        (lambda m: setattr(m, "late", nn.Parameter(torch.ones(1))) or 1, "'late'.*makes a parameter"),
        (logs_in_backward, "backward changes 'log'"),
    ],
)
def test_what_cannot_be_followed_is_refused_and_left_alone(factor, message):
    model, seed = holding(factor, values=iter([1, 2]), log=[]), random.getstate()
    before = dict(vars(model))
    with pytest.raises(ingot.ExportError, match=message):
        ingot.joint.compile(model, (X,))
    assert (vars(model), model.log, next(model.values), random.getstate()) == (before, [], 1, seed)
    assert sys.gettrace() is None or "ingot" not in sys.gettrace().__module__


def test_an_average_that_keeps_its_graph_is_refused():
    model = Model(lambda m: setattr(m, "mean", m.mean * 0.9 + m.weight) or 1)
    model.register_buffer("mean", torch.zeros(4))
    (compiled := ingot.joint.compile(model, (X,)))(X)
    with pytest.raises(ingot.ExportError, match=r"'mean'.*detach"):
        compiled(X)
