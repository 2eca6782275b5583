"""What statements share: how they are drawn, and how they find or make their operands."""

import torch

FLOATS = (torch.float32,) * 5 + (torch.float64, torch.float16, torch.bfloat16, torch.bfloat16)
DTYPES = (*FLOATS, torch.int64, torch.int64, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool)
_SLICES = ("1:", ":-1", "::2", "1::2", "1::3", ":2", "2:5", "-2:", ":1", "0", "-1", "1", "None")

# With how often each is drawn.
KINDS = {}


def kind(weight):
    return lambda function: KINDS.setdefault(function, weight) and function


def ranked(d, least=1):
    return d.pick(lambda name: d.rank(name) >= least)


def any_number(d, dtype):
    if dtype.is_floating_point:
        return d.choice(["2", "3", "-1", "0", "1", "0.5", "-0.0", "0.0", "41.0", "0.1", "1.01", "inf"])
    large = ["3000000000", "4294967296", "-2147483649"] if dtype == torch.int64 else []
    return d.choice(["True", "False"] if dtype == torch.bool else ["0", "1", "2", "3", "7", "41", "-1", "-3", *large])


def unsigned_zero(d, x):
    """Of 0 and -0, either is the greater."""
    return " + 0.0" if d.dtype(x).is_floating_point else ""


def converted(d, x, dtype):
    return x if d.dtype(x) == dtype else d.let(f"{x}.to({dtype})")


def like(d, x, *, whole=False):
    """A tensor of the dtype of `x` that broadcasts to its shape, or with `whole` has it."""
    shape, axis = d.shape(x), d.axis(x)

    def fits(name):
        own = d.shape(name)
        spreads = len(own) <= len(shape) and all(a in (b, d.fixed(1)) for a, b in zip(own[::-1], shape[::-1]))
        return own == shape if whole else spreads

    if d.chance(0.25) and shape:
        moved = d.let(d.choice([f"{x}.flip({axis})", f"{x}.roll(1, {axis})", f"{x}.flip({axis}) * 2"]))
        return converted(d, moved, d.dtype(x))
    if d.chance(0.3):
        return d.source([size if whole or d.chance(0.7) else d.fixed(1) for size in shape], d.dtype(x))
    return converted(d, d.pick(fits), d.dtype(x))


def sliced(d, x):
    return ", ".join(d.choice(_SLICES) if d.chance(0.6) else ":" for _ in range(d.rank(x)))


def inside(d, index, x, axis):
    """Now and then an index is left out of range, for a later call to be refused."""
    size = d.size(x, axis)
    return d.let(d.choice([f"{index} % {size}"] * 3 + [f"{index}.clamp(0, {size} - 1)", f"{index}.abs()"]))


def indices(d, x, axis):
    """A vector of places along an axis."""
    size = d.size(x, axis)
    if d.chance(0.3):
        return d.let(
            d.choice([f"torch.arange({size}).flip(0)", f"torch.arange(0, {size}, 2)", f"torch.arange({size}) // 2"])
        )
    if d.chance(0.3):
        return inside(d, d.let(f"{d.pick()}.flatten().long()"), x, axis)
    return inside(d, d.source([d.any_size()], torch.int64), x, axis)
