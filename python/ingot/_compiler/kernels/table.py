"""The table of forms: for each op that Inductor would leave to libtorch, a function that needs only Triton.

A form has its op's signature, and is made of plain torch ops and kernel launches. It is traced on sizes that are
symbolic and may be 0 or 1, so it branches only on what is known statically. It returns `NotImplemented`, before it
has launched anything, for a case that it leaves to Inductor.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ingot._torch.dispatch import OpOverload

Form = Callable[..., Any]
_F = TypeVar("_F", bound=Form)


class FormTable(dict[OpOverload, Form]):
    """Forms by op. An op whose library may not be loaded yet is held by its qualified name, and found just the same."""

    def __init__(self) -> None:
        super().__init__()
        self.by_name: dict[str, Form] = {}

    def __missing__(self, op: object) -> Form:
        if isinstance(op, OpOverload) and op.name() in self.by_name:
            return self.by_name[op.name()]
        raise KeyError(op)

    def __contains__(self, op: object) -> bool:
        return super().__contains__(op) or (isinstance(op, OpOverload) and op.name() in self.by_name)

    def get(self, op: object, default: Any = None) -> Any:
        return self[op] if isinstance(op, OpOverload) and op in self else default

    def resolved(self) -> dict[OpOverload, Form]:
        """A plain dict of the forms whose ops exist now, for code that copies or iterates the table."""
        forms = dict(self)
        for name, function in self.by_name.items():
            library, _, op = name.partition("::")
            if (packet := getattr(getattr(torch.ops, library), op, None)) is not None:
                forms[packet.default] = function
        return forms


FORMS = FormTable()


def form(*ops: OpOverload | str, in_place: OpOverload | None = None) -> Callable[[_F], _F]:
    """Registers the form of `ops`. The op `in_place` gets it too, with the result copied to its first argument."""

    def register(function: _F) -> _F:
        def overwrite(target: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            result = function(target, *args, **kwargs)
            return result if result is NotImplemented else target.copy_(result)

        for op in ops:
            if isinstance(op, str):
                FORMS.by_name[op] = function
            else:
                FORMS[op] = function
        if in_place is not None:
            FORMS[in_place] = overwrite
        return function

    return register
