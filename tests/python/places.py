"""The places where Python can keep a value. Each function gives a getter and a setter for a new, empty one."""

import collections
import contextvars
import dataclasses
import threading
import types

import torch
from torch import nn


class Slotted:
    __slots__ = ("h",)


@dataclasses.dataclass
class Record:
    h: object = None


def in_a_cell():
    h = None

    def put(value):
        nonlocal h
        h = value

    return lambda: h, put


def in_a_global():
    scope = {"__name__": "model", "h": None}
    exec("def get(): return h\ndef put(value):\n    global h\n    h = value", scope)
    return scope["get"], scope["put"]


def in_a_default():
    def get(box=[None]):  # noqa: B006
        return box[0]

    return get, lambda value: get.__defaults__[0].__setitem__(0, value)


def attribute_of(owner):
    return lambda: getattr(owner, "h", None), lambda value: setattr(owner, "h", value)


def item_of(owner, key):
    return lambda: owner[key], lambda value: owner.__setitem__(key, value)


def in_a_queue():
    queue = collections.deque(maxlen=1)
    return lambda: queue[-1] if queue else None, queue.append


def in_a_dict_of_objects():
    first, second = nn.Identity(), nn.Identity()
    return item_of({first: None, second: None, 0: None, "0": None}, first)


def in_a_variable():
    variable = contextvars.ContextVar("h", default=None)
    return variable.get, variable.set


PLACES = {
    "module": lambda: attribute_of(nn.Module()),
    "namespace": lambda: attribute_of(types.SimpleNamespace()),
    "dataclass": lambda: attribute_of(Record()),
    "slot": lambda: attribute_of(Slotted()),
    "class": lambda: attribute_of(type("Shared", (), {})),
    "function": lambda: attribute_of(lambda: None),
    "tensor": lambda: attribute_of(torch.zeros(1)),
    "thread": lambda: attribute_of(threading.local()),
    "list": lambda: item_of([None], 0),
    "dict": lambda: item_of({("layer", 0): None}, ("layer", 0)),
    "keyed by object": in_a_dict_of_objects,
    "defaultdict": lambda: item_of(collections.defaultdict(lambda: None), "h"),
    "deque": in_a_queue,
    "cell": in_a_cell,
    "global": in_a_global,
    "default": in_a_default,
    "variable": in_a_variable,
}
