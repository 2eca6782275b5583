"""Lists the names that a function reads, from its bytecode or its source."""

from __future__ import annotations

import dataclasses
import dis
import functools
import types


@dataclasses.dataclass
class Names:
    """`text` stands for the code itself, without its file and its lines."""

    globals: set[str] = dataclasses.field(default_factory=set)
    locals: set[str] = dataclasses.field(default_factory=set)
    attributes: set[str] = dataclasses.field(default_factory=set)
    imports: set[tuple[str, int]] = dataclasses.field(default_factory=set)
    strings: set[str] = dataclasses.field(default_factory=set)
    text: str = ""

    def read(self, code: types.CodeType) -> None:
        instructions = list(dis.get_instructions(code))
        for index, instruction in enumerate(instructions):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                self.globals.add(instruction.argval)
            elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
                self.attributes.add(instruction.argval)
            elif instruction.opname == "IMPORT_NAME":
                level = [i.argval for i in instructions[:index] if i.opname == "LOAD_CONST"][-2]
                self.imports.add((instruction.argval, level))
        self.locals.update(code.co_varnames[code.co_argcount + code.co_kwonlyargcount :])
        self.strings.update(constant for constant in code.co_consts if isinstance(constant, str))
        self.text += f"{code.co_code.hex()}{code.co_names}"
        for constant in code.co_consts:
            if isinstance(constant, types.CodeType):
                self.read(constant)
            else:
                self.text += repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)


@functools.lru_cache(maxsize=4096)
def names_in(code: str | types.CodeType) -> Names:
    names = Names()
    names.read(compile(code, "<kernel>", "exec", dont_inherit=True) if isinstance(code, str) else code)
    return names
