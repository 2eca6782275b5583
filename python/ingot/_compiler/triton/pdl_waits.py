"""Adds the instructions of programmatic dependent launch to a kernel's PTX, with its first loads of weights ahead.

Triton's pipeliner starts each operand's loads in turn, so a wait in the source would come before nearly all of them.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import re
from collections.abc import Collection

# Where a kernel lets the next one start: by ending, once it has waited, after its last loop, or before it waits.
RELEASES = ("", "start", "tail", "first")
_WAIT, _RELEASE = "\tgriddepcontrol.wait;", "\tgriddepcontrol.launch_dependents;"
# This only counts for a profiler, but ptxas moves nothing across it, which may cost registers.
_PIN = "\tpmevent 0;"
# Each descriptor's first use would otherwise wait for it to be fetched, and an output's comes at the very end.
_PREFETCH = "\t{{ .reg .b64 map; mov.b64 map, {}; cvta.param.u64 map, map; prefetch.tensormap [map]; }}"
_NO_INSTRUCTION = re.compile(r"|\.(loc|reg|local|pragma)\s[^;]*;?|\$\w+:")
_INSTRUCTION = re.compile(r"(@!?%\w+\s+|)([\w.:]+)\s*(\{[^}]*\}|[^,\[;]*)([^;]*);")
_BRANCH = re.compile(r"(?:@!?%\w+\s+)?bra(?:\.uni)?\s+(\$\w+);")
# These touch only the registers that they name. One with `.cc` also sets a carry.
_ARITHMETIC = re.compile(
    r"(mov|add|sub|mul|mad|fma|div|rem|neg|abs|min|max|and|or|xor|not|shl|shr|shf|bfe|prmt|setp|selp|cvt|cvta"
    r"|createpolicy|ld\.param)(\.(?!cc\b)[\w:]+)*"
)
_COMMIT, _BARRIER = "cp.async.commit_group", re.compile(r"bar\.sync\s+0;")
# These touch no memory beyond the block's own. Whatever is not listed comes after the wait.
_PRIVATE = re.compile(
    rf"{_ARITHMETIC.pattern}|(shfl|redux|elect|bar\.sync|bar\.warp|(ld|st)\.shared(::cta)?|{_COMMIT}"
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
    predicate: list[str]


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
            if not parts or not (_PRIVATE.fullmatch(parts[2]) or _LOAD.fullmatch(parts[2])):
                return found, index
            found.append(_Instruction(index, parts[2], *map(_NAME.findall, parts.group(3, 4, 1))))
        return found, self.begin

    def needs(self, opening: list[_Instruction], pointers: Collection[int], steady: Collection[int]) -> list[int]:
        """The lines of the loads that may read what another kernel is still writing."""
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
        return [i.line for i in loads if not set() < origins_of(i) <= set(steady)]

    def put_off(self, opening: list[_Instruction], needs: list[int], end: int) -> tuple[list[int], int]:
        """The lines, from the first of `needs` on, that can move down past the others, and the position to move to.

        An asynchronous copy that starts later is only a slower one. A weight's joins an earlier group, and ends sooner.
        """
        end = min([end, *(place for jump in self.jumps for place in jump if place > needs[0])])
        loaded = {name for i in opening if _LOAD.fullmatch(i.op) for name in i.results}
        moved: list[int] = []
        written: set[str] = set()
        read: set[str] = set()
        for i in (i for i in opening if needs[0] <= i.line < end):
            used, is_load = {*i.sources, *i.predicate}, _LOAD.fullmatch(i.op)
            # What uses a weight would hold up the other loads until that has come.
            tied = used & (written | loaded) or set(i.results) & (written | read)
            if i.line in needs or i.op == _COMMIT or (tied and (is_load or _ARITHMETIC.fullmatch(i.op))):
                moved.append(i.line)
                written.update(i.results)
                read.update(used)
            elif tied or (i.op.startswith("bar.") and not _BARRIER.fullmatch(self.code[i.line])):
                return moved, i.line
        return moved, end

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
    top = kernel.on_every_path(kernel.next_instruction(kernel.begin))
    added[top] += map(_PREFETCH.format, maps)
    opening, end = kernel.opening()
    needs = kernel.needs(opening, pointers, steady)
    moved, wait = list[int](), kernel.on_every_path(needs[0] if needs else end)
    if wait in needs:
        moved, wait = kernel.put_off(opening, needs, end)
    ahead = [i.op for i in opening if i.line < wait and i.line not in moved]
    # Unless an early load needs them, ptxas would put off even divisions until after the wait.
    if any(op.startswith(("div.", "rem.")) for op in ahead) and not any(map(_LOAD.fullmatch, ahead)):
        added[wait].append(_PIN)
    added[wait] += [_WAIT, *(kernel.lines[line] for line in moved)]
    # A barrier may have kept another thread's store from a load that has now passed it.
    passed = [line for line in kernel.code[min(moved, default=wait) : wait] if _BARRIER.fullmatch(line)]
    added[wait] += passed[:1] if any("ld.global" in kernel.code[line] for line in moved) else []
    places = {"start": wait, "tail": max(wait, kernel.after_loops()), "first": top}
    if release:
        added[places[release]].append(_RELEASE)
    gone = set(moved)
    kept = ([] if index in gone else [line] for index, line in enumerate(kernel.lines))
    return "\n".join(line for index, own in enumerate(kept) for line in (*added[index], *own))
