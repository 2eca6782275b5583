"""The source of a kernel that runs several matmuls through one template, each on its own range of the grid."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence

from ingot._compiler import _ir
from ingot._compiler.triton.call import Constant, Descriptor, Leaf, Pointer

_LOADER = re.compile(r"def (?:left|right)\(.*\n.*= parameters\n((?:    .*\n)*)")
_TILE = "matrix, row, column, row_mask, {}, parameters"
_SUMS = "product, second, {}, first, "
# The template's tuple of parameters has one for each member, then one for the loaders, and then the member's number.
_LOADERS = """
@triton.jit
def left(matrix, tap, row, depth, row_mask, depth_mask, parameters):
    return left_0(matrix, tap, row, depth, row_mask, depth_mask, parameters[-2])


@triton.jit
def right(matrix, tap, depth, column, depth_mask, column_mask, parameters):
    return right_0(matrix, tap, depth, column, depth_mask, column_mask, parameters[-2])
"""


def loaders_of(kernel: _ir.Kernel) -> tuple[str, list[str]]:
    """Their lines, and the parameters that those use."""
    lines = "".join(_LOADER.findall(kernel.source))
    return lines, [name for name in kernel.parameters if re.search(rf"\b{name}\b", lines)]


def _function(head: str, lines: Sequence[str], language: str = "triton") -> str:
    return f"\n\n@{language}.jit\ndef {head}:\n" + "".join(f"    {line}\n" for line in lines)


def _branches(member: str, statements: Sequence[str]) -> list[str]:
    tests = [f"{'elif' if number else 'if'} {member} == {number}" for number in range(len(statements) - 1)]
    return [line for test, statement in zip([*tests, "else"], statements) for line in (f"{test}:", f"    {statement}")]


@dataclasses.dataclass
class Entry:
    """`given` has each member's parameters and its arguments of the template. `functions` are those that it takes."""

    name: str
    kernels: Sequence[_ir.Kernel]
    given: Sequence[dict[str, Leaf]]
    functions: Sequence[str | None]

    def _tuple(self, number: int) -> str:
        return f"({''.join(f'{self._shared(name, number)}, ' for name in self.kernels[number].parameters)})"

    def _shared(self, name: str, number: int) -> str:
        """The argument for a member's parameter: the first that has the same address."""
        leaf = self.given[number][name]
        alike = (
            f"{key}_{i}" for i, own in enumerate(self.given) for key in self.kernels[i].parameters if own[key] == leaf
        )
        return next(alike) if isinstance(leaf, Pointer) else f"{name}_{number}"

    def _kernel(self, lines: list[str], language: str, glue: str = "") -> tuple[str, list[Leaf]]:
        tests = (f"(tl.program_id(0) >= before_{number}).to(tl.int32)" for number in range(1, len(self.kernels)))
        lines = [f"member = {' + '.join(tests)}", *lines]
        used = set(re.findall(r"\w+", "\n".join(lines)))
        args = {
            f"{key}_{i}": leaf for i, own in enumerate(self.given) for key, leaf in own.items() if f"{key}_{i}" in used
        }
        head = ", ".join(f"{key}: tl.constexpr" if isinstance(arg, Constant) else key for key, arg in args.items())
        own = (re.sub(r"(?m)^def (\w+)", rf"def \1_{i}", kernel.source) for i, kernel in enumerate(self.kernels))
        return "\n\n".join([*own, glue]) + _function(f"{self.name}({head})", lines, language), list(args.values())

    def _width(self, number: int) -> int:
        width = self.given[number]["n"]
        assert isinstance(width, Constant)
        return int(width.value)

    def _arguments(self, number: int) -> list[str]:
        return [name for name in self.given[number] if name not in self.kernels[number].parameters]

    def with_own_loops(self) -> tuple[str, list[Leaf]]:
        """The source and its arguments, for the specialised template."""
        calls = []
        for number in range(len(self.kernels)):
            functions = ", ".join(f"{name}_{number}" for name in self.functions)
            arguments = ", ".join(f"{name}={name}_{0 if name == 'a' else number}" for name in self._arguments(number))
            calls.append(f"matmul_template({functions}, {self._tuple(number)}, {arguments})")
        return self._kernel(_branches("member", calls), "gluon")

    def with_one_loop(self, template: str, language: str, *, early: bool, stores: bool) -> tuple[str, list[Leaf]]:
        """No branch then holds back the first loads of weights. With `early`, every member loads for its epilogue ahead
        of the loop. With `stores`, the template stores the result.
        """
        first, numbers, tile = self.given[0], range(len(self.kernels)), _TILE.format("column_mask")
        loaded, lines = loaders_of(self.kernels[0])[1], []
        for name in (*self._arguments(0), *loaded):
            varies = name != "a" and any(own[name] != first[name] for own in self.given)
            lines.append(f"{name}{': tl.constexpr' * (isinstance(first[name], Constant) and not varies)} = {name}_0")
            by_branch = isinstance(first[name], Descriptor)
            form = "if member == {1}: {0} = {0}_{1}" if by_branch else "{0} = tl.where(member == {1}, {0}_{1}, {0})"
            lines += [form.format(name, number) for number in numbers[1:] if varies]
        chosen = "".join(f"{name}, " if name in loaded else f"{name}_0, " for name in self.kernels[0].parameters)
        parameters = f"({', '.join(map(self._tuple, numbers))}, ({chosen}), member)"
        arguments = ", ".join(f"{name}={name}" for name in self._arguments(0))
        lines.append(f"{template}_template({', '.join(map(str, self.functions))}, {parameters}, {arguments})")

        # Each member's loads are masked only by its own width, so Triton finds those that are the same.
        masked = [f"preload_{i}({_TILE.format(f'column < {self._width(i)}')}[{i}])" for i in numbers]
        loads = [f"loaded[{i}]" if early else f"preload_{i}({tile}[{i}])" for i in numbers]
        calls = [f"finish_{i}({_SUMS.format(loads[i])}{tile}[{i}], STORE)" for i in numbers]
        calls = [f"result = tl.broadcast_to({call}, product.shape)" for call in calls] if stores else calls
        preload = _function(f"preload({tile})", [f"return {', '.join(masked) if early else 'matrix'}"])
        finish = [*_branches("parameters[-1]", calls), f"return {'result' if stores else 'product'}"]
        glue = _LOADERS + preload + _function(f"finish({_SUMS.format('loaded')}{tile}, STORE: tl.constexpr)", finish)
        return self._kernel(lines, language, glue)
