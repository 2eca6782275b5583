"""The kinds of statement. Each adds a few lines to a draft, and may try what eager refuses."""

import torch

from fuzzer.operands import DTYPES, any_number, converted, indices, inside, kind, like, ranked, sliced, unsigned_zero


@kind(2)
def argument(d):
    d.source([d.any_size() for _ in range(d.choice([0, 1, 2, 2, 2, 2, 3, 3, 4]))], d.choice(DTYPES))


@kind(8)
def view(d):
    x = ranked(d)
    a, b, last = d.axis(x), d.axis(x), d.rank(x) - 1
    sizes = [d.size(x, axis) for axis in d.random.sample(range(last + 1), last + 1)]
    forms = [
        *[f"[{sliced(d, x)}]"] * 4,
        *[f".permute({d.random.sample(range(last + 1), last + 1)})", f".transpose({a}, {b})"] * 2,
        f".reshape({', '.join(sizes)})",
        f".flatten({min(a, b)}, {max(a, b)})",
        ".flatten()",
        f".unflatten({a}, {d.choice([(2, -1), (-1, 2), (-1, 4), (3, -1)])})",
        f".unsqueeze({a}).expand({[d.between(2, 5) if axis == a else -1 for axis in range(last + 2)]})",
        f".diagonal({d.between(-1, 1)}, {a}, {b})",
        f".unfold({a}, {d.between(1, 3)}, {d.between(1, 3)})",
        f".narrow({a}, {d.size(x, a)} // 2, {d.size(x, a)} // 3)",
    ]
    d.let(x + d.choice(forms))


@kind(4)
def move(d):
    x = ranked(d)
    axis, repeats = d.axis(x), [d.between(1, 3) for _ in range(d.rank(x))]
    forms = [f"flip({axis})", f"roll({d.between(-3, 9)}, {axis})", f"repeat({repeats})", "roll(5)", "tril(1)", "triu()"]
    d.let(f"{x}.{d.choice([*forms, f'repeat_interleave(2, {axis})', 'clone()', 'contiguous()', 'mT.contiguous()'])}")


@kind(8)
def arithmetic(d):
    x = d.pick()
    dtype = d.dtype(x)
    y = any_number(d, dtype) if d.chance(0.35) else like(d, x)
    signs = ["+", "+", "-", "*", "*", "<", ">=", "==", "!=", *(["/"] if dtype.is_floating_point else ["&", "|", "^"])]
    # Eager rounds at each step of these in a narrow float.
    signs += ["//", "%"] if dtype.itemsize >= 4 or not dtype.is_floating_point else []
    forms = [f"{x} {sign} {y}" for sign in signs] + [f"-{x}", f"{x}.abs()", f"{x}.floor()", f"{x}.round()"]
    forms += [f"{x}.{name}({y}){unsigned_zero(d, x)}" for name in ("clamp_min", "clamp_max")]
    forms += [f"torch.where({x} > 0, {x}, {y})", f"torch.where({x} > {y}, {y}, {x} * 2)"]
    d.let(d.choice(forms))


@kind(1)
def narrow_floats(d):
    """A bfloat16 may stay wider between ops, but not on its way to a comparison or an integer."""
    x = converted(d, d.pick(), torch.bfloat16)
    chain = f"({x} * {d.choice(['1.01', '0.1', '41.0'])} + {like(d, x)})"
    d.let(d.choice([f"{chain} >= {like(d, x)}", f"({chain} * 100).int()", f"{chain} == {x}"]))


@kind(3)
def cast(d):
    x, dtype = d.pick(), d.choice(DTYPES)
    aliases = not (d.dtype(x).is_floating_point or dtype.is_floating_point)
    bits = f"{x}{'' if aliases else '.clone()'}.view({dtype})"
    reinterprets = d.chance(0.25) and torch.bool not in (dtype, d.dtype(x))
    d.let(bits if reinterprets else f"{x}.to({dtype})" + d.choice(["", "", f".to({d.dtype(x)})"]))


@kind(2)
def coordinates(d):
    x = ranked(d)
    size = d.size(x, d.axis(x))
    text = f"torch.arange({size})"
    for _ in range(d.between(1, 4)):
        number = d.choice([any_number(d, torch.int64), "1000000007", size, f"torch.arange({size})"])
        text = f"({text} {d.choice(['+', '-', '*', '*', '//', '%'])} {number})"
    d.let(text + d.choice(["", "", ".clamp(1, 4)", f" < {size}", f"[:, None] <= torch.arange({d.size(x, -1)})"]))


@kind(7)
def reduction(d):
    x = ranked(d)
    axis, keep, zero = d.axis(x), d.chance(0.5), unsigned_zero(d, x)
    axes = sorted({axis, d.axis(x)} if d.chance(0.3) else {axis})
    forms = [f"sum({axes}, {keep})"] * 4 + [f"{name}({axes}, {keep}){zero}" for name in ("amax", "amin")]
    forms += [
        f"argmax({axis}, {keep})",
        f"min({axis}, {keep})[1]",
        f"max({axis}, {keep})[0]{zero}",
        "argmin()",
        "sum()",
    ]
    forms += [f"any({axis}, {keep})", f"mean({axes}, {keep})" if zero else f"prod({axis}, {keep})"]
    result = d.let(f"{x}.{d.choice(forms)}")
    if d.chance(0.5):
        d.let(f"{x} {d.choice('+-*')} {converted(d, result, d.dtype(x))}")


@kind(2)
def scan(d):
    x = ranked(d)
    d.let(f"{x}.{'cumsum' if d.dtype(x).is_floating_point or d.chance(0.8) else 'cumprod'}({d.axis(x)})")


@kind(1)
def approximate(d):
    x = converted(d, ranked(d), torch.float32)
    forms = [f"{x}.softmax({d.axis(x)})", f"{x}.log_softmax({d.axis(x)})", f"F.layer_norm({x}, {x}.shape[-1:])"]
    d.let(d.choice([*forms, f"{x}.exp()", f"{x}.tanh()", f"{x}.sigmoid()"]))


@kind(4)
def join(d):
    x = ranked(d)
    axis = d.axis(x)
    parts = [x, *(like(d, x, whole=True) for _ in range(d.between(1, 2)))]
    parts = d.random.choices(parts, k=d.choice([2, 2, 3, 4, 10]))
    cut = [f"{part}[{':, ' * axis}{d.choice(['1:', ':2', '::2', ':', ':', ':0'])}]" for part in parts]
    d.let(f"torch.cat([{', '.join(cut)}], {axis})" if d.chance(0.75) else f"torch.stack([{', '.join(parts)}], {axis})")


@kind(2)
def pad(d):
    x = ranked(d)
    pads = [d.between(-1, 3) for _ in range(2 * d.between(1, min(d.rank(x), 2)))]
    edges = f"F.pad({x}[None], {[abs(n) for n in pads]}, {d.choice(['reflect', 'replicate'])!r})[0]"
    d.let(edges if d.chance(0.25) else f"F.pad({x}, {pads}, value={any_number(d, d.dtype(x))})")


@kind(1)
def window(d):
    x = d.pick(lambda name: d.rank(name) in (2, 3) and d.dtype(name).is_floating_point)
    pool = (
        f"F.max_pool{d.rank(x) - 1}d({x}, {d.between(2, 4)}, {d.between(1, 3)}, {d.between(0, 1)}, return_indices=True)"
    )
    forms = [f"{pool}[0] + 0.0", f"{pool}[1]", f"F.interpolate({x}[None], scale_factor={d.choice([2, 3, 1.5, 0.5])})"]
    d.let(d.choice([*forms, f"{x}.cummax({d.axis(x)})[1]", f"{x}[..., :3].diag_embed({d.between(-1, 1)})"]))


@kind(4)
def gather(d):
    x = ranked(d)
    axis = d.axis(x)
    if d.chance(0.25):
        d.let(f"{x}.gather({axis}, {inside(d, converted(d, like(d, x, whole=True), torch.int64), x, axis)})")
        return
    index, lead = indices(d, x, axis), ":, " * axis
    forms = [f"{x}.index_select({axis}, {index})", f"{x}[{lead}{index}]", f"{x}[{lead}-1 - {index}]"]
    d.let(d.choice([*forms, f"{x}[{lead}{index}, {index} % 2]", f"{x}[{lead}{index}[:, None].expand(-1, 2)]"]))


@kind(4)
def scatter(d):
    x = ranked(d)
    axis, other = d.axis(x), like(d, x, whole=True)
    if d.chance(0.3):
        index = inside(d, converted(d, like(d, x, whole=True), torch.int64), x, axis)
        forms = [("scatter_add", other), ("scatter", f"{other}.gather({axis}, {index})"), ("scatter", "1")]
    else:
        # Where an index repeats, so does its value.
        index = indices(d, x, axis)
        values = d.let(f"{other}.index_select({axis}, {index})")
        forms = [("index_add", f"{values}.flip({axis})"), ("index_copy", values), ("index_fill", "1")]
        if d.chance(0.3):
            accumulated = f"{x}.movedim({axis}, 0).index_put_([{index}], {values}.movedim({axis}, 0), True)"
            d.write(d.choice([f"{x}[{':, ' * axis}{index}] {d.choice(['=', '+='])} {values}", accumulated]))
            return
    name, values = d.choice(forms)
    if name == "scatter_add" and not unsigned_zero(d, x) and d.chance(0.4):
        name, values = "scatter_reduce", f"{values}, {d.choice(['amax', 'amin'])!r}, include_self={d.chance(0.5)}"
    call = f"({axis}, {index}, {values})"
    d.write(f"{x}.{name}_{call}") if d.chance(0.6) else d.let(f"{x}.{name}{call}")


@kind(8)
def write(d):
    x = d.pick()
    if d.rank(x) and d.chance(0.25):
        lead, tail = ":, " * d.axis(x), d.choice([".clone()", " * 2", ""])
        to, source = d.random.sample(d.choice([["1:", ":-1"], ["0", "-1"], [":2", "-2:"], ["::2", "1::2"]]), 2)
        d.write(f"{x}[{lead}{to}] {d.choice(['=', '+='])} {x}[{lead}{source}]{tail}")
        return
    x = d.let(f"{x}[{sliced(d, x)}]") if d.rank(x) and d.chance(0.5) else x
    y, number = like(d, x), any_number(d, d.dtype(x))
    forms = [f"copy_({y})", f"copy_({y}.clone())", f"add_({y})", f"mul_({y})", f"add_({number})", f"mul_({number})"]
    forms += [f"fill_({number})", f"masked_fill_({y} > 0, {number})", f"copy_({x}.t().clone())", f"copy_({y}.double())"]
    d.write(f"{x}.{d.choice([*forms, f'sub_({x}.sum({d.axis(x)}, True))', f'copy_({x}.cumsum({d.axis(x)}))'])}")


@kind(2)
def writes(d):
    """Into parts of one size, which may share a kernel if they are apart."""
    x = ranked(d)
    lead, other = ":, " * d.axis(x), like(d, x, whole=True)
    parts = d.choice([["1:", ":-1"], [":2", "1:3", "2:4"], ["0", "1", "-1"], ["0:4:2", "1:5:2", "2:6:2"]])
    for _ in range(d.between(2, 3)):
        d.write(f"{x}[{lead}{d.choice(parts)}] {d.choice(['=', '=', '+='])} {other}[{lead}{d.choice(parts)}] * 3")


@kind(2)
def launch(d):
    x = d.pick(lambda name: d.rank(name) == 2 and d.dtype(name) in (torch.float32, torch.int64))
    if d.chance(0.4):
        d.let(f"launch({x})")
    else:
        d.write(f"launch({d.choice([x, like(d, x, whole=True)])}, {x})")


@kind(1)
def read(d):
    """The host waits for a number, and nothing may move across that."""
    x, y = d.pick(), d.pick(lambda name: not d.dtype(name).is_floating_point)
    number = f"{y}.sum().clamp(-3, 3).item()"
    d.let(f"{x} * {number}") if d.chance(0.5) else d.write(f"{x}.add_({number})")


@kind(1)
def branch(d):
    x = ranked(d)
    other = d.choice(["a + b", "b.clone()", f"a.roll(1, {d.axis(x)}) * b"])
    operands = f"({x}.contiguous(), {like(d, x, whole=True)}.clone().contiguous())"
    d.let(f"cond(({d.pick()} > 0).sum() % 2 == 0, lambda a, b: a * a, lambda a, b: {other}, {operands})")
