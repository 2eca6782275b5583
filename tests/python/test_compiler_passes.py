"""What each pass does to a small program, and what the verifier refuses. The fuzzer checks the results."""

import interpreting
import pytest
import torch
import torch.nn.functional as F
from exporting import dim

import ingot
from ingot._compiler import _ir


class Scheduled:
    def __init__(self, model, *examples, shapes=None):
        first = interpreting.compilations(model, examples, shapes)[0]
        self.stages, self.ahead = interpreting.stages(first.translations[first.trace.tape])
        program = self.stages["assign_buffers"]
        schedule = program.schedule()
        self.kernels = [work for _, work in schedule if isinstance(work, _ir.Kernel)]
        self.kinds = [kernel.kind for kernel in self.kernels]
        self.copies = len(program.last_copies) + sum(len(copies) for copies, _ in schedule)
        kinds = [kind for kind, _, _ in program.buffers]
        self.written = [kinds[buffer] for k in self.kernels for buffer, _, access in k.pointers if "w" in access]


def ones(*shape):
    return torch.ones(shape)


@pytest.mark.parametrize(
    ("model", "shape", "kinds"),
    [
        (lambda x: (x.flip(0) * 2 + x).relu()[1:], (8, 40), ["pointwise"]),
        (lambda x: torch.cat([x + 1, x[:, ::2], -x], 1) * 3, (8, 40), ["pointwise"]),
        (lambda x: (x + 1, x * 2), (8, 40), ["pointwise"]),
        (lambda x: (x * 2).softmax(-1) + 1, (8, 40), ["reduction"]),
        (lambda x: x.max(1), (8, 40), ["reduction"]),
        (lambda x: x.sum(1) + 1, (40, 9), ["pointwise"]),
        (lambda x: x.sum(), (1 << 20,), ["reduction"] * 2),
        (lambda x: x.sum(1), (1024, 1024), ["reduction"]),
        (lambda x: x - x.sum(1).flip(0)[:, None], (16, 40), ["reduction", "pointwise"]),
        (lambda x: x.T.contiguous() + 1, (64, 48), ["tiled"]),
        (lambda x: x.T.contiguous() + 1, (64, 3), ["pointwise"]),
    ],
)
def test_kernels(model, shape, kinds):
    assert Scheduled(model, ones(*shape)).kinds == kinds


def assign(to, value):
    def model(x):
        x[to] = value(x)

    return model


def add_to_a_part(x):
    x[1:3] += 2


@pytest.mark.parametrize(
    "model",
    [lambda x: [x.mul_(2)][:0], lambda x: [x.sub_(x.sum(1, True))][:0], add_to_a_part, assign(3, lambda x: x[3] * 2)],
)
def test_a_write_that_reads_only_its_own_place_is_one_kernel_in_place(model):
    found = Scheduled(model, ones(16, 40))
    assert (len(found.kernels), set(found.written), found.copies) == (1, {"input"}, 0)


def test_a_shift_saves_its_part_first_and_copies_nothing_else():
    found = Scheduled(assign(slice(1, 3), lambda x: x[:2] * 2), ones(16, 40))
    assert (found.written, found.copies) == (["temp", "input"], 0)


def test_a_flip_onto_itself_is_not_in_place():
    found = Scheduled(assign(..., lambda x: x.flip(0)), ones(16, 40))
    assert (found.written, found.copies) == (["temp"], 1)


@pytest.mark.parametrize(("second", "kernels"), [(slice(2, 4), 1), (slice(1, 3), 2)])
def test_two_writes_share_a_kernel_only_if_they_are_apart(second, kernels):
    def model(x, y):
        x[:2] = y + 1
        x[second] = y * 2

    assert len(Scheduled(model, ones(16, 40), ones(2, 40)).kernels) == kernels


def test_a_scatter_copies_an_input_that_the_model_leaves_alone():
    examples = ones(16, 40), torch.arange(2), ones(2, 40)
    assert Scheduled(lambda x, i, y: x.index_copy(0, i, y), *examples).copies == 1
    assert Scheduled(lambda x, i, y: [x.index_copy_(0, i, y)][:0], *examples).copies == 0


def test_work_on_weights_alone_leaves_the_call():
    weight = ones(40)
    found = Scheduled(lambda x: x * weight.exp().cumsum(0), ones(8, 40))
    assert found.kinds == ["pointwise"]
    assert "exp(" not in found.kernels[0].source
    assert "scan" in str(found.ahead)


def test_only_a_bfloat16_that_reaches_a_comparison_must_round():
    def exact(model):
        lines = str(Scheduled(model, ones(8).bfloat16()).stages["mark_exact"]).splitlines()
        return [" exact" in line for line in lines if "bfloat16[8] = cast" in line]

    assert exact(lambda x: x * 3 + 1) == [False, False]
    assert exact(lambda x: x * 3 + 1 > 0) == [True, True]


def test_a_check_that_cannot_fail_is_dropped():
    assert not Scheduled(lambda x, i: x[i.clamp(0, 7)], ones(8), torch.arange(3)).kernels[0].has_checks
    assert Scheduled(lambda x, i: x[i.clamp(0, 8)], ones(8), torch.arange(3)).kernels[0].has_checks


@pytest.mark.parametrize(("high", "conditions"), [(2**20, False), (2**30, True)])
def test_32_bit_addresses_have_a_condition_where_the_range_is_too_long(high, conditions):
    (kernel,) = Scheduled(lambda x: x + 1, ones(8, 40), shapes=({0: dim(high=high)},)).kernels
    assert kernel.narrow_where is not None
    assert bool(kernel.narrow_where) == conditions


LAYERS = {
    "shuffle": lambda x, i: x.reshape(32, -1).T.contiguous(),
    "shuffle and add": lambda x, i: x.reshape(32, -1).T.contiguous() + 1,
    "reflect": lambda x, i: F.pad(x, [1, 0], "reflect")[:, :32],
    "roll": lambda x, i: x.roll(i, 0),
}


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_a_chain_of_index_maps_gives_short_indices_and_the_right_elements(layer):
    def model(x):
        for i in range(16):
            x = layer(x, i)
        return x

    found = interpreting.interpreted(model, (ones(7, 32),), ({0: dim(low=2, high=64)},))
    x = torch.randn(5, 32)
    assert torch.equal(found(x, after="assign_buffers")[0], model(x))
    first = found.compilations[0]
    program = interpreting.stages(first.translations[first.trace.tape])[0]["assign_buffers"]
    assert max(len(line) for _, kernel in program.schedule() for line in kernel.source.splitlines()) < 2000


def _foreign_variable(b, x, i):
    return b.add("view", "float32", [4], [x], at=[_ir.variables([3])[0], 0])


@pytest.mark.parametrize(
    ("wrong", "expected"),
    [
        (lambda b, x, i: b.add("add", "float32", [4, 6], [x, i]), "one dtype"),
        (lambda b, x, i: b.add("add", "float32", [4, 6], [x, x, x]), "2 operands"),
        (lambda b, x, i: b.add("neg", "float32", [6, 4], [x]), "operands of its own shape"),
        (lambda b, x, i: b.add("lt", "float32", [4, 6], [x, x]), "another dtype of the result"),
        (lambda b, x, i: b.add("shl", "float32", [4, 6], [x, x]), "another dtype than float32"),
        (lambda b, x, i: b.add("bitcast", "int64", [4, 6], [x]), "numbers of one width"),
        (lambda b, x, i: b.add("scan", "float32", [4, 6], [x], axes=[1, 0], combine="add"), "sorted axes"),
        (_foreign_variable, "only its own variables"),
    ],
)
def test_the_verifier_names_a_wrong_node_and_its_line(wrong, expected):
    builder = _ir.Builder()
    x, i = (builder.add("input", dtype, [4, 6], number=k) for k, dtype in enumerate(("float32", "int64")))
    builder.locate("gelu", "model.py:7")
    program = builder.finish([wrong(builder, x, i)], [])
    with pytest.raises(ingot.ExportError, match=rf"model\.py:7: .* of gelu: expected {expected}"):
        program.run_passes(None, lambda name: None)
