"""`ingot.op`: the decorator, and the eager call that passes the dispatcher by."""

from __future__ import annotations

import functools
import inspect
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, Protocol, TypeVar, cast

import torch

from ingot._custom.definition import PLAIN_TENSORS, Definition
from ingot._custom.schema import Schema, Unregistrable
from ingot._custom.values import INERT, children, field_names, tensors_in
from ingot._torch.dispatch import is_any_autocast_enabled, len_torch_dispatch_stack
from ingot._torch.loading import increment_version

_P = ParamSpec("_P")
_R_co = TypeVar("_R_co", covariant=True)
_R = TypeVar("_R")
_F = TypeVar("_F", bound=Callable[..., Any])


class Op(Protocol[_P, _R_co]):
    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R_co: ...

    def register_fake(self, function: _F, /) -> _F:
        """Gives the shapes of the results, for a body that cannot be traced. It takes the op's own arguments."""

    def register_autograd(
        self, backward: Callable[..., Any], /, *, setup_context: Callable[..., Any] | None = None
    ) -> None:
        """Gives the gradient, as `torch.library.register_autograd` does."""


# The function is written out for each op, since binding *args and looping over them would cost more than all the rest.
# Dynamo traces it too, and takes the first branch.
_TEMPLATE = """
def make(_dispatch, _call, _body, {defaults}):
    def {name}({parameters}):
        if _compiling():
            return _dispatch({values})
        if {slow}:
            return _call({values})
        {loops}
        {mark}
        return _body({passed})
    return {name}
"""
_LOOP = """
        _in_{name} = _openers[_type({name})]({name})
        for _item in _in_{name}:
            if _item.requires_grad and _gradients() if _type(_item) in _plain else {otherwise}:
                return _call({values})
"""


def _is_special(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return type(value) not in PLAIN_TENSORS or (value.requires_grad and torch.is_grad_enabled())
    return any(map(_is_special, children(value) or ()))


class _Openers(dict[type, Callable[[Any], Any]]):
    """For each class, a quick way to what is directly inside a value; or to the value itself, if it is a tensor."""

    def __missing__(self, kind: type) -> Callable[[Any], Any]:
        names = field_names(kind) or ()
        self[kind] = tuple if issubclass(kind, tuple | list) else tensors_in
        if issubclass(kind, torch.Tensor):
            self[kind] = lambda tensor: (tensor,)
        elif len(names) > 1:
            self[kind] = operator.attrgetter(*names)
        return self[kind]


_NAMES = {
    "_compiling": torch.compiler.is_dynamo_compiling,
    "_modes": len_torch_dispatch_stack,
    "_autocast": is_any_autocast_enabled,
    "_gradients": torch.is_grad_enabled,
    "_mark": increment_version,
    "_plain": PLAIN_TENSORS,
    "_inert": INERT,
    "_type": type,
    "_is_special": _is_special,
    "_openers": _Openers(),
}


def _checks(definition: Definition, values: str) -> dict[str, str]:
    """The code that tells when the bare function will not do, and that marks what it writes."""
    names = [parameter.name for parameter in definition.parameters]
    try:
        known = Schema(definition.body, ()).parameters
        kinds = [p.native or ("Tensor[]" if "tensor" in p.holds else "") for p in known]
    except Unregistrable:
        kinds = ["Tensor[]"] * len(names)
    tests, needs, loops, written = ["_modes()", "_autocast()"], ["False"], [], []
    for index, (name, kind) in enumerate(zip(names, kinds)):
        on_host, mutated = index in definition.host, index in definition.mutated
        if kind == "Tensor" or (kind == "Tensor?" and not mutated):
            present = "" if kind == "Tensor" else f"{name} is not None and "
            tests.append(f"{present}(_type({name}) not in _plain{f' or not {name}.is_cpu' if on_host else ''})")
            needs.append(f"{present}{name}.requires_grad")
            written += [name] * mutated
        elif kind.startswith("Tensor"):
            tests += ["True"] * on_host
            otherwise = "True" if mutated else "_type(_item) not in _inert and _is_special(_item)"
            loops.append(_LOOP.format(name=name, otherwise=otherwise, values=values))
            written += [f"*_in_{name}"] * mutated
    marked = written[0][1:] if len(written) == 1 and written[0][0] == "*" else f"({', '.join(written)},)"
    return {
        "slow": " or ".join([*tests, f"_gradients() and ({' or '.join(needs)})"]),
        "loops": "".join(loops),
        "mark": f"_mark({marked})" if written else "",
    }


class _Name(str):
    __repr__ = str.__str__


def _entry(definition: Definition) -> Any:
    parameters = definition.parameters
    defaults = {f"_default_{p.name}": p.default for p in parameters if p.default is not p.empty}
    bare = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else _Name(f"_default_{p.name}"))
        for p in parameters
    ]
    forms = {"KEYWORD_ONLY": "{0}={0}", "VAR_POSITIONAL": "*{0}", "VAR_KEYWORD": "**{0}"}
    values = ", ".join(p.name for p in parameters)
    source = _TEMPLATE.format(
        name="op_" + definition.name.partition("::")[2],
        defaults=", ".join(defaults),
        parameters=str(inspect.Signature(bare))[1:-1],
        values=values,
        passed=", ".join(forms.get(p.kind.name, "{0}").format(p.name) for p in parameters),
        **_checks(definition, values),
    )
    scope: dict[str, Any] = dict(_NAMES)
    exec(compile(source, f"<ingot.op {definition.name}>", "exec"), scope)
    return scope["make"](definition.dispatch, definition.call, definition.body, **defaults)


def _names(given: Iterable[str] | str) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def op(
    name: str, *, mutates: Iterable[str] = (), host: Iterable[str] = (), tags: Sequence[torch.Tag] = ()
) -> Callable[[Callable[_P, _R]], Op[_P, _R]]:
    """Makes an annotated function one op of `torch.compile`'s graph, whatever its body does.

    Args:
        name: "library::op". The op is also `torch.ops.library.op`.
        mutates: The parameters whose tensors the function writes.
        host: The parameters whose tensors the function must get on the CPU.
        tags: More of PyTorch's tags for the op.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", name, re.ASCII):
        raise ValueError(f'ingot.op: expected a name such as "library::op", got {name!r}')
    written, on_host = _names(mutates), _names(host)

    def decorate(function: Callable[_P, _R]) -> Op[_P, _R]:
        if not inspect.isfunction(inspect.unwrap(function)) and not inspect.ismethod(function):
            raise TypeError(f"op {name}: expected a Python function, got {function!r}; call it from an annotated one")
        known = list(inspect.signature(function).parameters)
        if unknown := [item for item in (*written, *on_host) if item not in known]:
            raise ValueError(f"op {name} has no parameter {unknown[0]!r}, only {known}")
        definition = Definition(name, function, written, on_host, tags)

        def register_fake(fake: _F, /) -> _F:
            definition.fake = fake
            return fake

        def register_autograd(backward: Callable[..., Any], /, *, setup_context: Any = None) -> None:
            definition.formula.backward, definition.formula.setup_context = backward, setup_context

        entry: Any = functools.update_wrapper(_entry(definition), function, updated=())
        entry.register_fake, entry.register_autograd, entry._qualname = register_fake, register_autograd, name
        return cast(Op[_P, _R], entry)

    return decorate
