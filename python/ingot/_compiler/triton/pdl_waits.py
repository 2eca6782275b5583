"""Adds the instructions of programmatic dependent launch to a kernel's PTX, and changes nothing else in it."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import re
from collections.abc import Collection

# Where a kernel lets the next one start: by ending, as soon as it has waited, or after its last loop.
RELEASES = ("", "start", "tail")
_WAIT, _RELEASE = "\tgriddepcontrol.wait;", "\tgriddepcontrol.launch_dependents;"
# Each descriptor's first use would otherwise wait for it to be fetched, and an output's comes at the very end.
_PREFETCH = "\t{{ .reg .b64 map; mov.b64 map, {}; cvta.param.u64 map, map; prefetch.tensormap [map]; }}"
_NO_INSTRUCTION = re.compile(r"|\.(loc|reg|local|pragma)\s[^;]*;?|\$\w+:")
_INSTRUCTION = re.compile(r"(?:@!?%\w+\s+)?([\w.:]+)\s*([^;]*);")
_BRANCH = re.compile(r"(?:@!?%\w+\s+)?bra(?:\.uni)?\s+(\$\w+);")
# These touch no memory beyond the block's own. Whatever is not listed comes after the wait.
_PRIVATE = re.compile(
    r"(mov|add|sub|mul|mad|fma|div|rem|neg|abs|min|max|and|or|xor|not|shl|shr|shf|bfe|prmt|setp|selp|cvt|cvta"
    r"|shfl|redux|elect|createpolicy|bar\.sync|bar\.warp|ld\.param|(ld|st)\.shared(::cta)?"
    r"|mbarrier\.(init|arrive\.expect_tx)\.shared(::cta)?)(\.[\w.:]+)?"
)
_LOAD = re.compile(r"(ld\.global|cp\.async\.c[ag]\.shared\.global|cp\.async\.bulk\.tensor\.\dd\.shared::\w+\.global).*")
_NAME = re.compile(r"%\w+|\w+_param_\d+")


@dataclasses.dataclass(frozen=True)
class _Instruction:
    line: int
    op: str
    results: list[str]
    sources: list[str]


class _Kernel:
    """Positions are numbers of lines, and what is put at one goes before that line."""

    def __init__(self, ptx: str) -> None:
        self.lines = ptx.split("\n")
        self.code = [line.partition("//")[0].strip() for line in self.lines]
        head = next(i for i, line in enumerate(self.code) if line.startswith(".visible .entry"))
        self.begin = self.code.index("{", head) + 1
        depths = itertools.accumulate(line.count("{") - line.count("}") for line in self.code[self.begin :])
        self.end = self.begin + next(index for index, depth in enumerate(depths) if depth < 0)
        self.parameters = _NAME.findall(" ".join(self.code[head + 1 : self.begin]))
        body = list(enumerate(self.code))[self.begin : self.end]
        labels = {line[:-1]: i for i, line in body if line.endswith(":")}
        self.jumps = [(i, labels.get(found[1], self.end)) for i, line in body if (found := _BRANCH.fullmatch(line))]

    def opening(self) -> tuple[list[_Instruction], int]:
        """The instructions ahead of the first that is neither private nor a load, and that one's position."""
        found: list[_Instruction] = []
        for index in range(self.begin, self.end):
            if _NO_INSTRUCTION.fullmatch(self.code[index]) or _BRANCH.fullmatch(self.code[index]):
                continue
            parts = _INSTRUCTION.fullmatch(self.code[index])
            if not parts or not (_PRIVATE.fullmatch(parts[1]) or _LOAD.fullmatch(parts[1])):
                return found, index
            first, rest = re.fullmatch(r"(\{[^}]*\}|[^,\[]*)(.*)", parts[2]).groups()  # type: ignore[union-attr]
            found.append(_Instruction(index, parts[1], _NAME.findall(first), _NAME.findall(rest)))
        return found, self.begin

    def first_need(self, pointers: Collection[int], steady: Collection[int]) -> int:
        """The first position at which the kernel may touch what another is still writing or reading."""
        opening, end = self.opening()
        origins: dict[str, set[int]] = collections.defaultdict(set, {self.parameters[i]: {i} for i in pointers})

        def origins_of(instruction: _Instruction) -> set[int]:
            return set().union(*(origins[name] for name in instruction.sources))

        # Shared memory is one more place through which an address can pass.
        flows = [
            dataclasses.replace(i, results=[*i.results, "shared"], sources=[*i.sources, "shared"])
            if ".shared" in i.op
            else i
            for i in opening
            if not _LOAD.fullmatch(i.op)
        ]
        while late := [(name, found) for i in flows for name in i.results if (found := origins_of(i) - origins[name])]:
            for name, found in late:
                origins[name] |= found
        loads = (i for i in opening if _LOAD.fullmatch(i.op))
        return next((i.line for i in loads if not set() < origins_of(i) <= set(steady)), end)

    def on_every_path(self, position: int) -> int:
        """The nearest position, at or before this one, that no branch crosses. Every thread passes it once."""
        while crossing := [min(jump) for jump in self.jumps if min(jump) < position <= max(jump)]:
            position = min(crossing)
        return position

    def next_instruction(self, position: int) -> int:
        return next((i for i in range(position, self.end) if not _NO_INSTRUCTION.fullmatch(self.code[i])), self.end)

    def after_loops(self) -> int:
        ends = [source + 1 for source, target in self.jumps if target < source]
        return self.next_instruction(max(ends)) if ends else self.begin


def rewritten(ptx: str, params: list[str], steady: Collection[int], release: str) -> str:
    """`params` has each parameter's kind, and `steady` the numbers of those that point to what no kernel writes."""
    kernel = _Kernel(ptx)
    pointers = [index for index, kind in enumerate(params) if kind in ("ptr", "tensormap")]
    maps = [name for name, kind in zip(kernel.parameters, params, strict=True) if kind == "tensormap"]
    added: dict[int, list[str]] = collections.defaultdict(list)
    added[kernel.on_every_path(kernel.next_instruction(kernel.begin))] += map(_PREFETCH.format, maps)
    wait = kernel.on_every_path(kernel.first_need(pointers, steady))
    added[wait].append(_WAIT)
    if release:
        added[max(wait, kernel.after_loops()) if release == "tail" else wait].append(_RELEASE)
    return "\n".join(line for index, own in enumerate(kernel.lines) for line in (*added[index], own))
