"""Reads Triton's MLIR into plain Python objects.

Triton's bindings can't read most attributes, so the text is parsed, in MLIR's generic form, where every op has the
same syntax. This is the only file that touches those bindings.
"""

from __future__ import annotations

import re
import tempfile
from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from ingot.errors import ExportError

_STRING = r'"(?:[^"\\]|\\.)*"'
_TOKEN = re.compile(_STRING + r"|->|[<>()\[\]{},]")
_HEAD = re.compile(r'(?:(%[^"]*) = )?"([\w.]+)"\(([^)]*)\)(?:\[([^\]]*)\])? ?')
_TENSOR = re.compile(r"tensor<((?:\d+x)*)(.*)>")
_LOCATION = re.compile(rf"({_STRING}):(\d+):|(#loc\d*)")


@dataclass(eq=False)
class Value:
    """An SSA value, compared by identity. `type` is MLIR's text, such as `tensor<4x!tt.ptr<f32>>`."""

    type: str

    @property
    def shape(self) -> tuple[int, ...]:
        tensor = _TENSOR.fullmatch(self.type)
        return tuple(int(size) for size in tensor[1].split("x")[:-1]) if tensor else ()

    @property
    def element(self) -> str:
        tensor = _TENSOR.fullmatch(self.type)
        return _split(tensor[2])[0] if tensor else self.type


@dataclass(eq=False)
class Block:
    arguments: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)


@dataclass(eq=False)
class Op:
    """One operation. Attributes are MLIR's text, a region is a list of blocks, and `location` is `file.py:12`."""

    name: str
    operands: list[Value] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    attributes: dict[str, str] = field(default_factory=dict)
    regions: list[list[Block]] = field(default_factory=list)
    successors: list[Block] = field(default_factory=list)
    location: str = ""

    def integer(self, name: str) -> int:
        return int(self.attributes[name].partition(":")[0])

    def integers(self, name: str) -> list[int]:
        return [int(item) for item in _split(self.attributes[name][:-1].partition(":")[2])]

    def string(self, name: str) -> str:
        """A string attribute, or the name in a reference to a symbol."""
        text = self.attributes[name].removeprefix("@")
        return _unquote(text) if text.startswith('"') else text

    def branches(self) -> list[tuple[Block, list[Value]]]:
        """The blocks that a `cf` op may go to, each with the values that it passes."""
        if self.name == "cf.cond_br":
            middle = 1 + self.integers("operandSegmentSizes")[1]
            return [(self.successors[0], self.operands[1:middle]), (self.successors[1], self.operands[middle:])]
        return [(block, self.operands) for block in self.successors]

    def walk(self) -> Iterator[Op]:
        """This op, and every op inside it."""
        yield self
        for region in self.regions:
            for block in region:
                for op in block.ops:
                    yield from op.walk()


@dataclass(eq=False)
class Module:
    """The `tt.func` ops by name. `entry` is the kernel, and the others are what it calls."""

    functions: dict[str, Op]
    entry: Op

    @property
    def name(self) -> str:
        return self.entry.string("sym_name")

    @property
    def parameters(self) -> list[Value]:
        return self.entry.regions[0][0].arguments


def parse(module: Any) -> Module:
    """Parses a Triton or Gluon module of any stage before LLVM, or its text. A parsed module is returned as it is."""
    if isinstance(module, Module):
        return module
    root = _Parser(generic_text(module)).parse()
    functions = {op.string("sym_name"): op for op in root.walk() if op.name == "tt.func"}
    public = [op for op in functions.values() if op.attributes.get("sym_visibility", '"public"') == '"public"']
    if len(public) != 1:
        raise ExportError(f"reading Triton IR: expected one public function, found {len(public)}")
    return Module(functions, public[0])


def generic_text(module: Any) -> str:
    """The module in MLIR's generic form. The module itself is left as it was."""
    from ingot._torch.triton import libtriton

    if isinstance(module, str) and '"builtin.module"' in module:
        return module
    context = libtriton.ir.context()
    for part in ("ir", "nvidia", "amd"):
        if hasattr(libtriton, part):
            getattr(libtriton, part).load_dialects(context)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.mlir")
        path.write_text(module if isinstance(module, str) else module.str(), encoding="utf-8")
        copy = libtriton.ir.parse_mlir_module(str(path), context)
    # MLIR prints a module that fails verification in the generic form, and an attribute of no dialect makes it fail.
    # It can't be removed again, hence the copy.
    copy.set_attr("generic", libtriton.ir.builder(context).get_unit_attr())
    # Some locations name the file that was read, and equal modules should give equal texts.
    text: str = copy.str().replace(str(path), path.name)
    if '"builtin.module"' not in text:
        raise ExportError("reading Triton IR: this version of Triton does not print MLIR's generic form")
    return text


def _unquote(text: str) -> str:
    def byte(match: re.Match[bytes]) -> bytes:
        return bytes([int(match[1], 16)]) if match[1] else match[2]

    return re.sub(rb"\\(?:([0-9A-F]{2})|(.))", byte, text[1:-1].encode()).decode(errors="replace")


def _top_level(text: str) -> Iterator[re.Match[str]]:
    """The commas and closing brackets of `text` that no bracket encloses."""
    depth = 0
    for token in _TOKEN.finditer(text):
        if token[0] in "<([{":
            depth += 1
        elif token[0] in ">)]}":
            depth -= 1
        if depth == 0 and token[0] in ",>)]}":
            yield token


def _split(text: str) -> list[str]:
    cuts = [-1, *(token.start() for token in _top_level(text) if token[0] == ","), len(text)]
    return [item for start, end in pairwise(cuts) if (item := text[start + 1 : end].strip())]


def _bracketed(text: str) -> tuple[str, str]:
    """What the opening bracket of `text` encloses, and what follows."""
    end = next(_top_level(text)).start()
    return text[1:end], text[end + 1 :].lstrip()


def _attributes(text: str) -> dict[str, str]:
    return {name.strip('"'): value for name, _, value in (item.partition(" = ") for item in _split(text))}


class _Parser:
    """MLIR prints one op, block label or region boundary on each line."""

    def __init__(self, text: str) -> None:
        lines = [line.strip() for line in text.split("\n")]
        self._aliases = dict(line.split(" = ", 1) for line in lines if line.startswith("#loc"))
        self._lines = iter(line for line in lines if line and not line.startswith(("#", "!", "//")))
        # A value may be printed after a use in another block, so names are looked up at the end.
        self._uses: list[tuple[Op, list[str], ChainMap[str, Value]]] = []

    def parse(self) -> Op:
        root = self._op(next(self._lines), ChainMap(), {})
        for op, names, scope in self._uses:
            op.operands = [scope[name] for name in names]
        return root

    def _op(self, line: str, scope: ChainMap[str, Value], labels: dict[str, Block]) -> Op:
        head = _HEAD.match(line)
        if not head:
            raise ExportError(f"reading Triton IR: expected an operation, found {line!r}")
        op = Op(head[2], successors=[labels.setdefault(label, Block()) for label in _split(head[4] or "")])
        self._uses.append((op, _split(head[3]), scope))
        rest = line[head.end() :]
        if rest.startswith("<{"):
            properties, rest = _bracketed(rest)
            op.attributes = _attributes(properties[1:-1])
        while rest in ("({", "}, {"):
            region, rest = self._region(scope.new_child())
            op.regions.append(region)
        rest = rest.removeprefix("}) ")
        if rest.startswith("{"):
            attributes, rest = _bracketed(rest)
            op.attributes |= _attributes(attributes)
        results, _, location = _bracketed(rest.removeprefix(": "))[1].removeprefix("-> ").partition(" loc(")
        op.results = [Value(text) for text in _split(results[1:-1] if results.startswith("(") else results)]
        op.location = self._location(location)
        names: list[str] = []
        for name, _, count in (group.partition(":") for group in _split(head[1] or "")):
            names += [f"{name}#{index}" for index in range(int(count))] if count else [name]
        scope.update(zip(names, op.results, strict=True))
        return op

    def _region(self, scope: ChainMap[str, Value]) -> tuple[list[Block], str]:
        blocks: list[Block] = []
        labels: dict[str, Block] = {}
        while not (line := next(self._lines)).startswith("}"):
            if label := re.match(r"\^\w+", line):
                blocks.append(labels.setdefault(label[0], Block()))
                rest = line[label.end() :]
                for argument in _split(_bracketed(rest)[0]) if rest.startswith("(") else []:
                    name, _, text = argument.partition(": ")
                    scope[name] = Value(text.partition(" loc(")[0])
                    blocks[-1].arguments.append(scope[name])
            else:
                blocks = blocks or [Block()]
                blocks[-1].ops.append(self._op(line, scope, labels))
        return blocks, line

    def _location(self, text: str) -> str:
        """The innermost line outside Triton's own library, which is the one that the kernel's author wrote."""
        for match in _LOCATION.finditer(text):
            if match[3]:
                if found := self._location(self._aliases.get(match[3], "")):
                    return found
            elif "/triton/language/" not in match[1]:
                return f"{Path(_unquote(match[1])).name}:{match[2]}"
        return ""
