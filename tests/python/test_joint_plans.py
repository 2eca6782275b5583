"""The `ingot` pass, and saved steps."""

import copy
import functools
import re

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from exporting import plan_of, target
from packages import command
from ranks import Ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from training import Block, Stack, With, count, outcome, with_kernels, without_kernels

import ingot
import ingot.joint
import ingot.nn
from ingot._backend import build
from ingot._torch import training
from ingot.joint import packing, pieces, rewrites

TOLERANCE = 1e-4


class Attention(nn.Module):
    def __init__(self, scale=1.0):
        super().__init__()
        self.embed, self.qkv, self.norm = nn.Embedding(11, 16), nn.Linear(16, 48), nn.BatchNorm1d(16)
        self.scale = scale

    def forward(self, tokens):
        q, k, v = self.qkv(self.embed(tokens)).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(-1, 16)
        logits = self.norm(mixed) * self.scale
        return F.cross_entropy(logits, tokens.flatten()), logits.T


def alike(got, expected, tolerance=TOLERANCE):
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance)


def nothing_compiles(monkeypatch):
    monkeypatch.setattr(build.Build, "__init__", None)
    monkeypatch.setattr("ingot.joint.build.capture", None)


def test_a_step_trains_like_eager_and_the_same_from_a_file(device, tmp_path, monkeypatch):
    model, tokens = Attention().to(device), torch.randint(11, (3, 5), device=device)
    compiled = ingot.joint.compile(copy.deepcopy(model), (tokens,), passes=["ingot"])
    ingot.joint.save(compiled, path := tmp_path / "step.ingot")
    entries = plan_of(path, target(device))["entries"]
    assert [entry["name"] for entry in entries] == ["forward", "backward"]
    assert {step["op"] for entry in entries for step in entry["variants"][0]["steps"]} <= {"launch", "fill", "copy"}

    nothing_compiles(monkeypatch)
    loaded = ingot.joint.load(path, copy.deepcopy(model), passes=["ingot"])
    for _ in range(2):
        tokens = torch.randint(11, (3, 5), device=device)
        got = outcome(compiled, tokens)
        alike(got, outcome(model, tokens))
        # On a GPU, atomics add an embedding's gradients in any order.
        alike(outcome(loaded, tokens), got, 0 if device == "cpu" else 1e-6)

    frozen, wider, other = copy.deepcopy(model), copy.deepcopy(model), copy.deepcopy(model)
    frozen.qkv.bias.requires_grad_(False)
    wider.embed = nn.Embedding(12, 16, device=device)
    other.forward = lambda tokens: model(tokens)
    for refused, message in (
        (lambda: loaded(tokens[:2]), r"another argument\[0\]: expected int64 \[3, 5\]"),
        (lambda: loaded.eval()(tokens), "another mode: expected train, got eval"),
        (lambda: ingot.joint.load(path, model, ["apply_sac"], ["ingot"]), "another list of passes"),
        (lambda: ingot.joint.load(path, Attention(2.0).to(device)), "another scale: expected 1.0, got 2.0"),
        (lambda: ingot.joint.load(path, other), "another forward: expected nothing"),
        (lambda: ingot.joint.load(path, wider), "another embed.weight"),
        (lambda: ingot.joint.load(path, frozen), "another qkv.bias"),
    ):
        with pytest.raises(ingot.InputError, match=message):
            refused()
    data = path.read_bytes()
    for damaged in (
        data[:100],
        data.replace(b'"version":3,"world', b'"version":9,"world'),
        data.replace(b'"spans"', b'"spanz"'),
    ):
        path.write_bytes(damaged)
        with pytest.raises(ingot.PackageError):
            ingot.joint.load(path, model)


class Language(nn.Module):
    """Its logits are most of what it saves. As is usual, the loss widens them."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(64, 16), ingot.nn.RMSNorm(16)
        self.mix, self.head = nn.Linear(16, 16, bias=False), nn.Linear(16, 64, bias=False)

    def forward(self, tokens):
        x = self.embed(tokens)
        return F.cross_entropy(self.head(x + self.mix(self.norm(x))).double(), tokens.roll(1))


def test_a_large_backward_frees_and_reuses_what_was_saved(device, tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "WORTHWHILE_BYTES", 1024)
    monkeypatch.setattr(rewrites, "REPEATED_BYTES", 1024)
    model, batches = Language().to(device), torch.randint(64, (2, 48), device=device)
    compiled = ingot.joint.compile(copy.deepcopy(model), (batches[0],), passes=["ingot"])
    (step,) = compiled._steps.values()
    _, *graphs = step.forward.pair.graphs.values()
    assert len(graphs) > 1
    assert len(step.forward.pair.chain.overwritten) == 1
    assert sum(count(graph, "ingot.norm.") for graph in graphs) == 1
    ingot.joint.save(compiled, path := tmp_path / "step.ingot")
    asked, copied = training.is_needed_later, []
    monkeypatch.setattr(training, "is_needed_later", lambda saved: copied.append(asked(saved)) or copied[-1])

    def gradients(module):
        module.zero_grad()
        first, second = map(module, batches)
        first.backward(retain_graph=True)
        second.backward()
        first.backward()
        packed = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: packed.append((t.detach(), t.clone())) or t.detach(), lambda t: t
        ):
            module(batches[0]).backward()
        assert all(torch.equal(*pair) for pair in packed)
        return [parameter.grad for parameter in module.parameters()]

    with ingot.on_cpu():
        expected = gradients(model)
    alike(gradients(compiled), expected)
    assert copied == [True, False, False, True]
    alike(gradients(ingot.joint.load(path, model := copy.deepcopy(model))), expected)


def test_small_saved_tensors_pass_as_one_and_order_no_more_steps(device, tmp_path, monkeypatch):
    model, batches = Attention().to(device), torch.randint(11, (2, 3, 5), device=device)

    def run(module):
        module.zero_grad()
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t.clone(), lambda t: t):
            losses = [module(tokens)[0] for tokens in batches]
        for loss in (*losses, losses[0]):
            loss.backward(retain_graph=True)
        return [parameter.grad for parameter in module.parameters()], kept

    expected, counts, arrows = run(copy.deepcopy(model))[0], [], []
    # None, then all but the attention's inputs, then all.
    for limit in (0, 1000, 1 << 20):
        monkeypatch.setattr(packing, "LARGEST_PART", limit)
        compiled = ingot.joint.compile(copy.deepcopy(model), (batches[0],), passes=["ingot"])
        gradients, kept = run(compiled)
        alike(gradients, expected)
        counts.append(len(kept))
        ingot.joint.save(compiled, path := tmp_path / "step.ingot")
        drawn = (command("graph", path, "--entry", entry).stdout for entry in ("forward", "backward"))
        arrows.append([re.findall(r"\w+ -> \w+", text) for text in drawn])
    assert counts[0] > counts[1] > counts[2]
    assert all(arrows[0])
    assert arrows[0] == arrows[1] == arrows[2]


def test_few_lookups_in_a_large_table_sum_their_gradients_in_float32(device):
    model = nn.Embedding(40, 8, padding_idx=3, device=device, dtype=torch.bfloat16)
    tokens = torch.tensor([[5, 3, 5, 39, 0], [5, 7, 0, 3, 5]], device=device)
    gradient = torch.randn(2, 5, 8, device=device).bfloat16()
    ingot.joint.compile(model, (tokens,), passes=["ingot"])(tokens).backward(gradient)
    expected = torch.zeros(40, 8, device=device).index_add(0, tokens.flatten(), gradient.flatten(0, 1).float())
    expected[3] = 0
    torch.testing.assert_close(model.weight.grad, expected.bfloat16())


@pytest.mark.usefixtures("opaque_kernels")
def test_bare_kernels_and_ops_are_part_of_the_plans(device):
    model, x = With(with_kernels).to(device), torch.randn(4, 8, device=device)
    reference = copy.deepcopy(model)
    reference.function = without_kernels
    compiled = ingot.joint.compile(model, (x,), passes=["ingot"])
    alike(outcome(compiled, x), outcome(reference, x))
    (step,) = compiled._steps.values()
    assert (step.forward.pair.problem, step.forward.pair.host_ops) == (None, set())


def test_an_op_with_no_form_is_a_host_step(device):
    model, x = nn.Conv1d(2, 3, 3).to(device), torch.randn(2, 2, 9, device=device, requires_grad=True)
    compiled = ingot.joint.compile(copy.deepcopy(model), (x,), passes=["ingot"])
    with torch.backends.cudnn.flags(allow_tf32=False):
        alike(outcome(compiled, x), outcome(model, x), TOLERANCE if device == "cpu" else 1e-2)


def test_a_generator_is_followed_but_cannot_be_saved(tmp_path):
    model = With(lambda m, x, generator: m.linear(x) * torch.rand(x.shape, generator=generator))
    x, seeded = torch.randn(4, 8), lambda: torch.Generator().manual_seed(2)
    compiled = ingot.joint.compile(copy.deepcopy(model), (x, seeded()), passes=["ingot"])
    alike(outcome(compiled, x, seeded()), outcome(model, x, seeded()))
    with pytest.raises(ingot.ExportError, match=r"cannot be saved: .* uses a generator"):
        ingot.joint.save(compiled, tmp_path / "step")
    with pytest.raises(ingot.ExportError, match='add "ingot" to passes'):
        ingot.joint.save(ingot.joint.compile(model, (x, seeded())), tmp_path / "step")


def model_for(shape):
    """Each has two kinds of rank: the first has five rows to split, and the second slices by the rank's place."""
    torch.manual_seed(0)
    return Stack(depth=0) if len(shape) == 1 else nn.Sequential(Block(8))


def sharded(shape, names=("dp", "tp")):
    model, mesh = model_for(shape), init_device_mesh("cpu", shape, mesh_dim_names=names[: len(shape)])
    if len(shape) == 2:
        whole = Replicate()
        plan = {"up": ColwiseParallel(output_layouts=whole), "down": RowwiseParallel(input_layouts=whole)}
        parallelize_module(model[0], mesh["tp"], plan)
    return ingot.joint.shard(model, mesh["dp"])


def compiled_for(shape):
    return ingot.joint.compile(sharded(shape), (torch.zeros(4, 8),), ["fsdp_reshard_after_fwd"], ["ingot"])


def losses(model, groups):
    """Ten steps, in each of which this process takes the mean over those groups' batches."""
    optimiser, found = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), []
    for step in range(10):
        data = [torch.randn(4, 8, generator=torch.Generator().manual_seed(100 * step + group)) for group in groups]
        each = torch.stack([F.mse_loss(model(batch)[:, :5], batch[:, 3:]) for batch in data])
        optimiser.zero_grad()
        each.mean().backward()
        optimiser.step()
        found.append(each.detach())
    return torch.stack(found)


def train_from(path, shape):
    with pytest.MonkeyPatch.context() as monkeypatch:
        nothing_compiles(monkeypatch)
        return losses(ingot.joint.load(path, sharded(shape)), [dist.get_rank() * 2 // dist.get_world_size()])


def train_compiled(shape):
    return losses(compiled_for(shape), [dist.get_rank()])


def refusal(path, *arguments):
    with pytest.raises(ingot.InputError) as raised:
        ingot.joint.load(path, sharded(*arguments))
    return str(raised.value)


@pytest.mark.parametrize("shape", [(2,), (2, 2)])
def test_one_process_builds_for_the_mesh_and_every_rank_follows_eager(shape, tmp_path):
    path, size = tmp_path / "step.ingot", 2 * len(shape)
    ingot.joint.save(functools.partial(compiled_for, shape), path, world_size=size)
    assert len(plan_of(path, "cpu")["entries"]) == 4
    expected = losses(model_for(shape), [0, 1])
    with pytest.raises(ingot.InputError, match=f"another mesh: expected {size} rank"):
        ingot.joint.load(path, model_for(shape))
    with Ranks(size) as ranks:
        got = ranks.run(train_from, path, shape)
        alike(torch.cat(got, 1), expected.repeat_interleave(size // 2, 1))
        if size == 2:
            alike(ranks.run(train_compiled, shape), got, 0)
        else:
            for other in (((4,),), (shape, ("tp", "dp"))):
                assert all("another mesh" in message for message in ranks.run(refusal, path, *other))
