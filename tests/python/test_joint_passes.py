"""Lists of passes, users' passes, dumps, repro scripts, and the passes that need no ranks."""

import copy
import runpy
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from training import (
    Stack,
    Watch,
    With,
    assert_trains_alike,
    count,
    outcome,
    quick_inductor,
    targets,
    with_kernels,
    without_kernels,
)

import ingot
import ingot.joint

DECOMPOSED = ["inductor_decomposition"]
aten = torch.ops.aten


@pytest.mark.parametrize(
    ("joint_passes", "passes", "fix"),
    [
        ([], ["cudagraph", "regional_inductor"], "move it after regional_inductor"),
        ([], ["autobucketing_reordering", "transformer_block_bucketing"], "keep one"),
        ([], ["full_inductor_compilation"], "add inductor_decomposition to joint_passes"),
        (DECOMPOSED, ["full_inductor_compilation", "autobucketing_reordering"], "move autobucketing_reordering before"),
        (DECOMPOSED, ["full_inductor_compilation", print], r"move print\(\) before it"),
        ([], ["ingot", "transformer_block_bucketing"], "move transformer_block_bucketing before it"),
        ([], ["ingot", "cudagraph"], "remove cudagraph"),
        (DECOMPOSED, ["regional_inductor", "full_inductor_compilation"], "keep one"),
        (["sac"], [], "choose from .*apply_sac"),
        ([], ["bucketing"], "choose from .*autobucketing_reordering"),
        (["cudagraph"], [], "move it to passes"),
        ([], ["apply_sac"], "move it to joint_passes"),
        (["apply_sac", "apply_sac"], [], "remove one"),
        ([], "cudagraph", r"write \['cudagraph'\]"),
        ([], [3], "a name or a function"),
    ],
)
def test_invalid_lists_are_refused_before_tracing(joint_passes, passes, fix):
    calls = []
    with pytest.raises(ValueError, match=fix) as raised:
        ingot.joint.compile(calls.append, (torch.ones(1),), joint_passes, passes)
    assert isinstance(raised.value, ingot.Error)
    assert not calls


def _sine_for_cosine(graph):
    for node in graph.graph.find_nodes(op="call_function", target=aten.cos.default):
        node.target = aten.sin.default


def test_users_passes_run_in_order_and_are_dumped(tmp_path):
    seen = []

    def note(graph, example_inputs):
        seen.append((count(graph, "aten.cos"), len(example_inputs)))
        return graph

    ingot.joint.register_joint_pass("test_sines", _sine_for_cosine)
    ingot.joint.register_pass("test_note")(note)
    x = torch.randn(3, requires_grad=True)
    compiled = ingot.joint.compile(torch.sin, (x,), [note, "test_sines", *DECOMPOSED], ["test_note"], dump=tmp_path)
    compiled(x).sum().backward()
    assert torch.equal(x.grad, x.sin())
    assert seen == [(1, 2), (0, 1), (0, 2)]
    dumps = {path.stem[4:]: path.read_text() for path in sorted(tmp_path.iterdir())}
    assert list(dumps) == [
        *(f"joint_{stage}" for stage in ("traced", "inductor_decomposition", "note", "test_sines")),
        *(f"{side}_{stage}" for stage in ("partitioned", "test_note") for side in ("forward", "backward")),
    ]
    assert ("aten.cos" in dumps["joint_note"], "aten.cos" in dumps["joint_test_sines"]) == (True, False)
    with pytest.raises(ValueError, match="one of Ingot's own"):
        ingot.joint.register_pass("cudagraph", note)


def test_a_users_pass_may_compile_or_retrace():
    def retrace(graph, inputs):
        return torch.fx.experimental.proxy_tensor.make_fx(graph)(*inputs)

    def interpret(graph):
        return torch.fx.Interpreter(graph).run

    model, x = Stack(depth=1), torch.randn(4, 8)
    assert_trains_alike(model, x, joint_passes=[retrace], passes=[interpret])
    with pytest.raises(ingot.ExportError, match="move regional_inductor before it"):
        ingot.joint.compile(model, (x,), passes=[interpret, "regional_inductor"])


def test_a_pass_that_changes_the_outputs_is_refused():
    def drop(graph):
        graph.graph.output_node().args = (graph.graph.output_node().args[0][1:],)

    with pytest.raises(ingot.ExportError, match=r"drop\(\) failed on the joint graph.*keep the outputs"):
        ingot.joint.compile(nn.Linear(2, 2), (torch.ones(2),), [drop])


def saved_bytes(graph):
    inputs = graph.graph.find_nodes(op="placeholder")
    return sum(node.meta["val"].nbytes for node in inputs if "role" not in node.meta)


@pytest.mark.parametrize("joint_passes", [[], DECOMPOSED])
def test_selective_checkpointing_saves_less(joint_passes):
    class Attending(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.stack = nn.Linear(8, 24), Stack(depth=1).layers[0]

        def forward(self, x):
            x = x + F.scaled_dot_product_attention(*self.qkv(x)[None, None].chunk(3, -1))[0, 0]
            return self.stack(F.dropout(x, 0.1))

    model, x, plain, lean = nn.Sequential(Attending(), Attending()), torch.randn(4, 8), Watch(), Watch()
    without = ingot.joint.compile(copy.deepcopy(model), (x,), joint_passes, [plain])
    compiled = ingot.joint.compile(model, (x,), [*joint_passes, "apply_sac"], [lean])
    torch.testing.assert_close(outcome(compiled, x), outcome(without, x), rtol=0, atol=0)
    assert saved_bytes(lean.graphs[1]) < 0.7 * saved_bytes(plain.graphs[1])
    # Each block repeats its second product, and no attention.
    assert (count(lean.graphs[1], "addmm"), count(plain.graphs[1], "addmm")) == (2, 0)
    assert count(lean.graphs[1], "attention") == count(plain.graphs[1], "attention") == 2


def test_decomposition_keeps_the_results():
    watch, model = Watch(), nn.Sequential(Stack(depth=1), nn.BatchNorm1d(5))
    assert_trains_alike(model, torch.randn(4, 8), joint_passes=[watch, *DECOMPOSED], tolerance=1e-4)
    assert not count(watch.graphs[0], "layer_norm") and not count(watch.graphs[0], "gelu")


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_cross_entropy_decomposes_without_a_scatter(reduction):
    def losses(m, x, labels):
        logits = m.linear(x)
        cases = [(logits, labels, None), (logits, labels, m.classes), (logits[0], labels[0], m.classes)]
        return [F.cross_entropy(*case, reduction=reduction) for case in cases]

    model, labels, watch = With(losses, classes=torch.rand(8)), torch.tensor([3, -100, 0, 7]), Watch()
    assert_trains_alike(model, torch.randn(4, 8), labels, joint_passes=[*DECOMPOSED, watch], tolerance=1e-5)
    assert not count(watch.graphs[0], "aten.scatter")


@quick_inductor()
def test_full_inductor_with_kernels_and_a_generator(device):
    def forward(inner):
        return lambda m, x, g: inner(m, x + torch.rand(4, 8, generator=g, device=x.device))

    model, x = With(forward(with_kernels)).to(device), torch.randn(4, 8, device=device)
    ours, theirs = (torch.Generator(device).manual_seed(5) for _ in range(2))
    with pytest.warns(UserWarning, match="changes numerics"):
        compiled = ingot.joint.compile(copy.deepcopy(model), (x, ours), DECOMPOSED, ["full_inductor_compilation"])
    model.function = forward(without_kernels)
    for _ in range(2):
        torch.testing.assert_close(outcome(compiled, x, ours), outcome(model, x, theirs), rtol=1e-5, atol=1e-5)


@quick_inductor()
def test_regional_inductor_compiles_only_what_is_marked(device):
    def forward(m, x):
        x = m.linear(x).sin()
        with torch.fx.traceback.annotate({"compile_with_inductor": {"inductor_configs": {"max_fusion_size": 32}}}):
            x = x.tanh() * 2
        return x.exp()

    model, watch = With(forward).to(device), Watch()
    assert_trains_alike(model, torch.randn(4, 8, device=device), passes=["regional_inductor", watch], tolerance=1e-5)
    assert [(count(graph, "inductor_region"), count(graph, "tanh")) for graph in watch.graphs] == [(1, 0)] * 2
    assert {"aten.sin.default", "aten.exp.default"} <= set(targets(watch.graphs[0]))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("backward", [False, True])
def test_regional_inductor_compiles_flex_attention_unmarked(device, backward):
    if backward and torch.device(device).type == "cpu":
        pytest.skip("PyTorch's FlexAttention has a backward only on a GPU")
    if device == "cpu" and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("Inductor's FlexAttention needs a CPU with AVX2")

    def forward(m, x):
        q, k, v = (m.linear(x + shift).repeat(1, 1, 1, 2) for shift in range(3))
        return flex_attention(q, k, v, score_mod=lambda score, b, h, i, j: score + (i - j) * 0.01)

    model, watch = With(forward).to(device).requires_grad_(backward), Watch()
    x, passes = torch.randn(1, 2, 128, 8, device=device), ["regional_inductor", watch]
    if backward:
        assert_trains_alike(model, x, passes=passes, tolerance=1e-3)
    else:
        torch.testing.assert_close(ingot.joint.compile(model, (x,), passes=passes)(x), model(x), rtol=1e-4, atol=1e-4)
    regions = [(count(graph, "inductor_region"), count(graph, "flex_attention")) for graph in watch.graphs]
    assert regions == [(1, 0)] * (1 + backward)


def refuse_draws(graph):
    for node in graph.graph.nodes:
        if node.kwargs.get("generator") is not None:
            generator = getattr(graph, node.kwargs["generator"].target)
            raise NotImplementedError(f"{node.meta['line']} draws {torch.rand(1, generator=generator.clone_state())}")


def test_a_repro_script_repeats_the_failure(tmp_path, monkeypatch, capsys):
    def forward(m, x, g):
        return with_kernels(m, x * torch.tensor([1.0, float("inf")]).clamp(max=2).sum() + torch.rand(8, generator=g))

    model, path = With(forward), tmp_path / "repro.py"
    arguments = (torch.randn(4, 8), torch.Generator().manual_seed(7))
    with pytest.raises(ingot.ExportError, match=r"repro='repro\.py'"):
        ingot.joint.compile(model, arguments, [refuse_draws])
    with pytest.raises(ingot.ExportError, match=r"repro\.py repeats this") as first:
        ingot.joint.compile(model, arguments, [refuse_draws], repro=path)
    monkeypatch.setattr(sys, "argv", [str(path)])
    with pytest.raises(NotImplementedError) as again:
        runpy.run_path(str(path), run_name="__main__")
    assert str(again.value) == str(first.value.__cause__)
    assert str(torch.rand(1, generator=arguments[1])) in str(again.value)
    assert "def _sum_squares" in path.read_text()
    monkeypatch.setattr(sys, "argv", [str(path), "--eager"])
    runpy.run_path(str(path), run_name="__main__")
    assert "([8, 8], " in capsys.readouterr().out


@quick_inductor()
def test_a_repro_script_repeats_a_compilers_failure(tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError("no compiler")

    monkeypatch.setattr(torch._inductor.compile_fx, "compile_fx_inner", refuse)
    monkeypatch.setattr(sys, "argv", [str(path := tmp_path / "repro.py")])
    with pytest.warns(UserWarning, match="numerics"):
        with pytest.raises(ingot.ExportError, match=r"full_inductor_compilation failed.*no compiler"):
            ingot.joint.compile(
                nn.Linear(2, 2), (torch.ones(2),), DECOMPOSED, ["full_inductor_compilation"], repro=path
            )
        with pytest.raises(OSError, match="no compiler"):
            runpy.run_path(str(path), run_name="__main__")
