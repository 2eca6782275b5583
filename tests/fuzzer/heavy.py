"""The statements that a template computes, with what may follow them into its kernel."""

import torch

from fuzzer.operands import FLOATS, converted, kind, like, ranked
from fuzzer.statements import join, scatter, view, writes


@kind(3)
def matmul(d):
    x = ranked(d, 2)
    x = x if d.dtype(x).is_floating_point else converted(d, x, d.choice(FLOATS))
    dtype, depth, columns = d.dtype(x), d.shape(x)[-1], d.any_size()
    forms = [
        lambda: f"{x} @ {like(d, x, whole=True)}.mT",
        lambda: f"{x}.mT @ {like(d, x, whole=True)}",
        lambda: f"{x} @ {d.source([depth, columns], dtype)}",
        lambda: f"F.linear({x}, {d.source([columns, depth], dtype)} * 2, {d.source([columns], dtype)})",
    ]
    _finish(d, d.let(d.choice(forms)()))


@kind(2)
def layer(d):
    """Matmuls that share a kernel or a launch: under a gate, a rotation of their columns, or a scale for each row."""
    dtype, distance = d.choice([torch.float32, torch.bfloat16]), d.choice([8, 16, 32, 64])
    depth, columns = d.fixed(d.choice([32, 48])), d.fixed(2 * distance * d.between(1, 3))
    x = d.source([d.any_size(), depth], dtype)
    if d.chance(0.5):
        wide = d.let(f"{x}.float()")
        x = d.let(f"({wide} * ({wide} * {wide}).sum(1, True).clamp(1, 2).floor()).to({dtype})")
    a, b = (d.let(f"F.linear({x}, {d.source([columns, depth], dtype)})") for _ in range(2))
    low, high = (d.let(f"{a}.unflatten(1, (-1, 2, {distance}))[:, :, {side}]") for side in range(2))
    forms = [f"{a}.relu() * {b} + 0.0", f"torch.cat([{low} - {high}, {low}], 2)", f"{low}.maximum({high}) + 0.0"]
    _finish(d, d.let(d.choice(forms)))


def _finish(d, result):
    """What a template may take into its epilogue."""
    for _ in range(d.between(0, 2)):
        result = d.let(d.choice([f"{result} + {like(d, result)}", f"{result}.relu() + 0.0", f"{result}.mT.half()"]))
    if d.chance(0.3):
        d.write(f"{like(d, result, whole=True)}.{d.choice(['copy_', 'add_'])}({result})")
    elif d.chance(0.5):
        d.choice([view, join, scatter, writes])(d)


@kind(1)
def convolution(d):
    x = d.pick(lambda name: 2 <= d.rank(name) <= 4 and len(set(d.shape(name)[d.rank(name) > 2])) == 1)
    x = x if d.dtype(x).is_floating_point else converted(d, x, torch.float32)
    axes, ins = max(d.rank(x) - 2, 1), d.shape(x)[d.rank(x) > 2][0]
    groups, transposed = d.choice([1, 1, ins, 2]) or 1, d.chance(0.25)
    outs, taps = groups * d.choice([1, 2, 5]), [d.between(1, 3) for _ in range(axes)]
    sizes = [ins, outs // groups, *taps] if transposed else [outs, ins // groups, *taps]
    weight, bias = (d.source(list(map(d.fixed, shape)), d.dtype(x)) for shape in (sizes, [outs]))
    options = f"stride={d.between(1, 2)}, padding={d.between(0, 2)}, dilation={d.between(1, 2)}, groups={groups}"
    _finish(d, d.let(f"F.conv{'_transpose' * transposed}{axes}d({x}, {weight}, {d.choice([bias, None])}, {options})"))


@kind(1)
def attention(d):
    x = converted(d, d.pick(lambda name: 2 <= d.rank(name) <= 4 and d.shape(name)[-1][0] <= 33), torch.float32)
    q, k, v = (d.let(f"{y}.clamp(-2, 2)[{'None, ' * (4 - d.rank(x))}:]") for y in (x, like(d, x, whole=True), x))
    keys = d.choice([":", "1:", "::2"])
    d.let(f"F.scaled_dot_product_attention({q}, {k}[:, :, {keys}], {v}[:, :, {keys}], is_causal={d.chance(0.5)})")
