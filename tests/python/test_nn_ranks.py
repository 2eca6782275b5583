import copy

import torch
import torch.distributed as dist
from layer_formulas import near, randomized
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from ingot import nn

WIDTH, INNER, STEPS = 48, 80, 5


class Stack(torch.nn.Module):
    def __init__(self):
        super().__init__()
        options = {"hidden_dropout": 0, "attention_dropout": 0, "device": "cpu"}
        self.angles = nn.RotaryPositionEmbedding(8).cpu()
        self.layers = torch.nn.ModuleList(nn.TransformerLayer(WIDTH, INNER, 6, **options) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x, rotary_pos_emb=self.angles(len(x)))
        return x.square().mean()


def losses(model, x):
    optimizer, found = torch.optim.SGD(model.parameters(), 0.02), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = model(x)
        loss.backward()
        optimizer.step()
        found.append(loss.detach())
    return torch.stack(found)


def train_sharded():
    model, x = randomized(Stack()), torch.randn(35, 4, WIDTH)
    expected, mesh = losses(copy.deepcopy(model), x), init_device_mesh("cpu", (2,))
    for index, layer in enumerate(model.layers):
        model.layers[index] = fully_shard(torch.compile(layer, fullgraph=True), mesh=mesh)
    fully_shard(model, mesh=mesh)
    got = losses(model, x.chunk(2, 1)[dist.get_rank()].contiguous())
    return got, expected, model.layers[0].layernorm_mlp.fc1_weight.to_local().shape


def test_compiled_layers_under_fsdp2_follow_the_unsharded_loss(two):
    (first, expected, shard), (second, _, _) = two.run(train_sharded)
    assert shard == (INNER // 2, WIDTH)
    assert expected[-1] < expected[0] / 2
    near([(first + second) / 2], [expected], 1e-4)


def scales(reduce_amax, compiled):
    layer, rank = nn.Linear(WIDTH, INNER, device="cpu"), dist.get_rank()
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    with nn.fp8_autocast(fp8_recipe=nn.DelayedScaling(reduce_amax=reduce_amax)):
        out = run(torch.full((70, WIDTH), (2.0, 7.0)[rank]))
    out.backward(torch.full_like(out, (14.0, 4.0)[rank]))
    return [layer.fp8_meta[key].scale[0].item() for key in ("scaling_fwd", "scaling_bwd")]


def test_ranks_share_their_amax(two):
    assert two.run(scales, True, False) == two.run(scales, True, True) == [[64, 4096]] * 2
    assert two.run(scales, False, False) == [[224, 4096], [64, 14336]]
