"""Makes a program line by line. A line stays if eager runs it at every size, and the referee has no objection."""

import random

import torch

from fuzzer import heavy, kernels, statements  # noqa: F401
from fuzzer.case import Case, Source, names_in, scope
from fuzzer.operands import KINDS
from fuzzer.referee import MOST_ELEMENTS, WIDER, Referee, Undefined

_SIZES = (1, 2, 2, 3, 3, 4, 5, 7, 8, 8, 12, 16, 17, 33)
_LONG = (70, 513, 2100, 9001, 33_000, 70_001)
_HUGE = 2**28


class Draft:
    """A size here is a tuple of its values in each call, and a shape is a tuple of those."""

    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)
        self.choice, self.between = self.random.choice, self.random.randint
        self.sources, self.lines, self.names = [], [], []
        self.ranges, self.calls = {}, [{} for _ in range(4)]
        for name in self.choice(["", "n", "n", "n", "nm"]):
            low = self.choice([0, 1, 1, 2, 4])
            long = self.choice(_LONG if name == "n" and self.chance(0.4) else (9, 16, 19, 40))
            # No tensor is quadratic in such a long size, so it can have a range that needs both widths of address.
            self.ranges[name] = low, self.choice([long, 4 * long, _HUGE if long > 2000 else long + 1])
            for call, size in zip(self.calls, [self.between(6, 8), long, *self.random.sample([low, low + 1], 2)]):
                call[name] = size
        self._restart()

    def chance(self, share):
        return self.random.random() < share

    def _restart(self):
        self.referee = Referee()
        self._scopes = [scope(eager=True) for _ in self.calls]
        for source in self.sources:
            self._bind(source)
        for line in self.lines:
            self._run(line)

    def _bind(self, source):
        for names, sizes in zip(self._scopes, self.calls):
            names[source.name] = source.make(sizes, self.seed)

    def _run(self, line):
        code = compile(line, "<line>", "exec")
        with self.referee:
            for names in self._scopes:
                exec(code, names)

    def tensors(self, name):
        return [names[name] for names in self._scopes]

    def dtype(self, name):
        return self._scopes[0][name].dtype

    def rank(self, name):
        return self._scopes[0][name].ndim

    def shape(self, name):
        return tuple(zip(*(tensor.shape for tensor in self.tensors(name))))

    def fixed(self, size):
        return (size,) * len(self.calls)

    def axis(self, name):
        return self.random.randrange(max(self.rank(name), 1))

    def size(self, name, axis):
        """As source text."""
        sizes = self.shape(name)[axis]
        return str(sizes[0]) if len(set(sizes)) == 1 else f"{name}.shape[{axis}]"

    def any_size(self):
        if self.ranges and self.chance(0.35):
            name = self.choice(list(self.ranges))
            return tuple(call[name] for call in self.calls)
        return self.fixed(self.choice((0, *_LONG)) if self.chance(0.05) else self.choice(_SIZES))

    def source(self, shape, dtype):
        """A new one. Raises `Undefined` for a shape that no argument can have."""
        known = {tuple(call[name] for call in self.calls): name for name in self.ranges}
        if not all(size in known or len(set(size)) == 1 for size in shape) or _count(shape) > MOST_ELEMENTS:
            raise Undefined("no source has this shape")
        sizes = tuple(known.get(size, size[0]) for size in shape)
        role = "x" if not self.sources or set(sizes) & set(self.ranges) else self.choice("xwws")
        values = self.choice(["small", "small", "small", "spread", "special", "wild"])
        source = Source(f"{role}{len(self.sources)}", dtype, sizes, values, len(sizes) > 1 and self.chance(0.15))
        self.sources.append(source)
        self.names.append(source.name)
        self._bind(source)
        return source.name

    def pick(self, wanted=lambda name: True):
        """Mostly one of the latest."""
        if not (found := list(filter(wanted, self.names))):
            raise Undefined("no tensor serves")
        return (
            found[-1 - min(int(self.random.expovariate(0.5)), len(found) - 1)]
            if self.chance(0.7)
            else self.choice(found)
        )

    def let(self, expression):
        name = f"v{len(self.lines)}"
        self._run(line := f"{name} = {expression}")
        if _count(self.shape(name)) > MOST_ELEMENTS or len({x.ndim for x in self.tensors(name)}) > 1:
            raise Undefined("it is too large, or has no one rank")
        self.lines.append(line)
        self.names.append(name)
        return name

    def write(self, line):
        try:
            self._run(line)
        except Exception:
            self._restart()
            raise
        self.lines.append(line)


def _count(shape):
    return max((torch.Size(sizes).numel() for sizes in zip(*shape)), default=1)


def generate(seed):
    draft = Draft(seed)
    # Each program favours a few kinds of statement, so that those meet each other often.
    weights = [weight * draft.choice([0, 1, 1, 4]) + 0.01 for weight in KINDS.values()]
    length = draft.choice([3, 6, 10, 16, 24])
    for _ in range(8 * length):
        kind = draft.random.choices(list(KINDS), weights)[0] if draft.names else statements.argument
        try:
            kind(draft)
        except (Undefined, RuntimeError, IndexError, TypeError, ValueError):
            continue
        if len(draft.lines) >= length:
            break
    text = " ".join(draft.lines)
    usable = [name for name in draft.names if all(draft.referee.distance(x) != WIDER for x in draft.tensors(name))]
    ends = [name for name in usable if name.startswith("v") and names_in(text).count(name) == 1]
    outputs = [name for name in usable if draft.chance(0.85 if name in ends else 0.1)] or usable[-1:]
    used = {size for source in draft.sources for size in source.shape}
    ranges = {name: span for name, span in draft.ranges.items() if name in used}
    calls = [{name: call[name] for name in ranges} for call in draft.calls[: 4 if ranges else 2]]
    # At the top of a long range, tiny blocks would be too many for a grid.
    tiny = ["tiny"] * 3 if all(high < _HUGE for _, high in ranges.values()) else []
    # Their few lanes would each add up so much of a long norm that it drifts past the tolerance.
    tiny = tiny if draft.referee.longest_norm <= 4096 else []
    choices = draft.chance(0.15), draft.choice([0, 0, draft.between(1, 5), *tiny]), draft.chance(0.4)
    return Case(draft.sources, draft.lines, outputs, ranges, calls, seed, *choices)
