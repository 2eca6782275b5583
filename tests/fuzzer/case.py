"""One program, with the sizes and the data that it is called with."""

import dataclasses
import functools
import linecache
import math
import re
import zlib

import torch
import user_kernels

from fuzzer import launches

_SPECIAL = (math.nan, math.inf, -math.inf, -0.0)
_WILD_FLOATS = (*_SPECIAL, 0.1, 0.3, 41.0, -41.0, 2.5, 65504.0, 2.0**24, 2.0**31, 1e30, 1e-40, 1 + 2.0**-8)
_WILD_INTEGERS = (2**31 - 1, 2**31, -(2**31), 2**32 + 5, 2**53 + 1, 2**63 - 1, -(2**63), 255, -128, 41 * 41)


@dataclasses.dataclass(frozen=True)
class Source:
    """An input (`x0`), a weight (`w0`) or a buffer that calls may write (`s0`). A size is a number, "n" or "m".

    `values` is "small" or "spread" for whole numbers, "special" for small ones with NaN, infinities and -0, and "wild"
    for those that round or overflow. With `transposed`, the axes lie in memory in the opposite order.
    """

    name: str
    dtype: torch.dtype
    shape: tuple
    values: str = "small"
    transposed: bool = False

    def make(self, sizes, seed):
        return self._made(tuple(sizes.get(size, size) for size in self.shape), seed).clone()

    @functools.lru_cache(maxsize=64)  # noqa: B019
    def _made(self, shape, seed):
        generator = torch.Generator().manual_seed(zlib.crc32(repr((self.name, shape, seed)).encode()))
        count, real = math.prod(shape), self.dtype.is_floating_point

        def integers(low, high, many):
            return torch.randint(low, high, (many,), generator=generator)

        most = 200 if self.values == "spread" else 4
        flat = integers(-most, most + 1, count).to(torch.float64 if real else torch.int64)
        if self.values == "wild" and real:
            flat += torch.randn(count, generator=generator, dtype=torch.float64) * integers(0, 2, count)
        # So few of them that a long reduction has its extremes, and their ties, far from its start.
        rare = {"spread": (1000, -1000), "special": _SPECIAL if real else ()}.get(self.values, ())
        edges, many = (rare, 4) if self.values != "wild" else (_WILD_FLOATS if real else _WILD_INTEGERS, count // 3 + 1)
        if edges and count:
            places = integers(0, count, many).bincount().nonzero().flatten()
            flat[places] = torch.tensor(edges, dtype=flat.dtype)[integers(0, len(edges), len(places))]
        flat = flat > 0 if self.dtype == torch.bool else flat.to(self.dtype)
        return flat.view(shape[::-1]).permute(list(range(len(shape)))[::-1]) if self.transposed else flat.view(shape)


def _add_one(x, out=None):
    """The first copy shows the referee where the kernel's programs would race."""
    result = x + 1
    return (x.new_empty(x.shape) if out is None else out).copy_(x).copy_(result)


def _branch(condition, then, otherwise, operands):
    return (then if condition else otherwise)(*operands)


def scope(*, eager):
    """The names that a line may use. Eager does in PyTorch what the exported model launches a kernel for."""
    launch, cond = (_add_one, _branch) if eager else (user_kernels.add_one_2d, torch.cond)
    kernel = launches.in_pytorch if eager else launches.in_triton
    return {"torch": torch, "F": torch.nn.functional, "inf": math.inf, "launch": launch, "cond": cond, "kernel": kernel}


def names_in(text):
    return re.findall(r"\b[xwsv]\d+\b", text)


def defined_by(line):
    return found[1] if (found := re.match(r"(v\d+) = ", line)) else None


@dataclasses.dataclass(frozen=True)
class Case:
    """The first of `calls` is the example. The last three fields take paths that only large tensors or a GPU would.

    `wide` forces 64-bit addresses. `config` picks among each kernel's configs, or is "tiny" for blocks of one row, so
    that a small tensor has many programs and a short row many turns of a loop. `backwards` runs the programs of a grid
    from the last. One of the two orders shows a program that reads what another writes.
    """

    sources: list[Source]
    lines: list[str]
    outputs: list[str]
    ranges: dict[str, tuple[int, int]]
    calls: list[dict[str, int]]
    seed: int = 0
    wide: bool = False
    config: int | str = 0
    backwards: bool = False

    def __repr__(self):
        def shown(value):
            many = isinstance(value, list) and (value is self.sources or value is self.lines)
            return "[\n" + "".join(f"        {item!r},\n" for item in value) + "    ]" if many else repr(value)

        return "Case(\n" + "".join(f"    {name}={shown(value)},\n" for name, value in vars(self).items()) + ")"

    @property
    def inputs(self):
        return [source for source in self.sources if source.name.startswith("x")]

    def arguments(self, sizes):
        return [source.make(sizes, self.seed) for source in self.inputs]

    def dynamic_shapes(self):
        dims = {name: torch.export.Dim(name, min=low, max=high) for name, (low, high) in self.ranges.items()}
        return tuple({a: dims[size] for a, size in enumerate(x.shape) if size in dims} for x in self.inputs)

    def model(self, *, eager):
        held = [source for source in self.sources if source not in self.inputs]
        body = [*(f"{s.name} = self.{s.name}" for s in held), *self.lines, f"return [{', '.join(self.outputs)}]"]
        text = f"def forward(self, {', '.join(x.name for x in self.inputs)}):\n" + "".join(f"    {x}\n" for x in body)
        linecache.cache["<case>"] = (0, None, text.splitlines(keepends=True), "<case>")
        exec(compile(text, "<case>", "exec"), names := scope(eager=eager))
        model = type("Model", (torch.nn.Module,), {"forward": names["forward"]})()
        for source in held:
            model.register_buffer(source.name, source.make({}, self.seed))
        return model
