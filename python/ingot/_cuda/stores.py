"""Finds which of its parameters a CUDA kernel writes through, from its PTX. The answer errs towards more."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator

_FUNCTION = re.compile(r"^(?=(?:\.visible |\.weak )?\.(?:entry|func) )", re.MULTILINE)
_INSTRUCTION = re.compile(
    r"(?:^|(?<=[;{}]))\s*(?:[$\w]+:\s+)*(?:@!?%?\w+\s+)?([a-z][\w.:]*)\s+([^;]+)(?=;)", re.MULTILINE
)
_STORE = re.compile(r"(st|atom|red|wmma\.store|multimem\.(st|red)|cp\.(reduce\.)?async\.bulk(?!\.prefetch))\.")
_SPACE = re.compile(r"\.(global|shared|local|param|const)")
_NAME = re.compile(r"[%$A-Za-z_][\w$]*")
# Their results say nothing of where a pointer points.
_NO_ADDRESS = re.compile(r"(setp|rem)\.|and\.\w+ .*, \d{1,4}$")
# All the places where a kernel may put a pointer aside.
_MEMORY = "memory"


def own_part(ptx: str, entry: str) -> str:
    """The PTX without the source's other kernels."""
    return "".join(part for part in _FUNCTION.split(ptx) if ".entry " not in part or f".entry {entry}(" in part)


def _names(text: str, function: int, entry: str) -> list[str]:
    """Registers belong to their function. An argument or a result has one name in every call."""

    def named(name: str) -> str:
        if name.startswith(f"{entry}_param_"):
            return name
        if passed := re.search(r"(param|retval)_?(\d+)$", name):
            return passed[1] + passed[2]
        return f"{function} {name}"

    return list(map(named, _NAME.findall(text)))


def _flows(ptx: str, entry: str) -> Iterator[tuple[list[str], list[str] | None]]:
    """Pairs of sources and what they flow into. None stands for the address of a write to global memory."""
    for number, function in enumerate(_FUNCTION.split(re.sub(r"//.*", "", ptx))):
        for op, operands in _INSTRUCTION.findall(function):
            first, rest = re.findall(r"(\{[^}]*\}|[^,]*)(.*)", operands, re.DOTALL)[0]
            results, sources = _names(first, number, entry), _names(rest, number, entry)
            space, wide = (_SPACE.findall(op) or ["global"])[0], bool(re.search(r"\.[bsu](64|128)", op))
            if space == "param" or not (_STORE.match(op) or op.startswith(("ld.", "ldu."))):
                if not _NO_ADDRESS.match(f"{op} {operands}"):
                    yield sources, results
                continue
            before, address, after = (_names(part, number, entry) for part in re.split(r"[\[\]]", operands, maxsplit=2))
            if _STORE.match(op) and space == "global":
                yield address, None
            if wide:
                yield after, [_MEMORY]
                yield [_MEMORY], before


def written(ptx: str, entry: str, pointers: list[int]) -> set[int]:
    """Those of the parameters at these positions from which the address of some write may come."""
    sources_of: dict[str | None, list[str]] = collections.defaultdict(list)
    for sources, results in _flows(own_part(ptx, entry), entry):
        for result in [None] if results is None else results:
            sources_of[result] += sources
    reached, pending = set(), list(sources_of[None])
    while pending:
        if (name := pending.pop()) not in reached:
            reached.add(name)
            pending += sources_of[name]
    return {index for index in pointers if f"{entry}_param_{index}" in reached}
