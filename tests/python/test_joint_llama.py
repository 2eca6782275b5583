"""The training example, and the sharding rules of `ingot.nn`'s ops, on gloo ranks."""

import pytest
import torch
import train_llama
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import ingot.nn

SMALL = "--device cpu --layers 1 --width 16 --heads 4 --kv_heads 2 --hidden 16 --vocabulary 16 --length 8 --batch 4"


def trained(flags):
    return train_llama.train(train_llama.parse(f"{SMALL} {flags}".split()))


def test_the_example_on_two_by_two_follows_one_process(four):
    alone = trained("--eager")
    assert alone[-1][0] < alone[0][0]
    eager = four.run(trained, "--shard 2 --tp 2 --eager")[0]
    torch.testing.assert_close(eager, alone, rtol=1e-4, atol=0)
    passes = "--compile.joint_passes fsdp_reshard_after_fwd,apply_sac --compile.passes transformer_block_bucketing"
    assert four.run(trained, f"--shard 2 --tp 2 {passes}")[0] == eager


def test_the_example_replays_cuda_graphs(gpu):
    flags = "--device cuda --width 128 --compile.joint_passes apply_sac --compile.passes cudagraph"
    torch.testing.assert_close(trained(flags), trained("--device cuda --width 128 --eager"), rtol=1e-3, atol=0)


def test_the_example_refuses_degrees_that_do_not_fit(capsys):
    with pytest.raises(SystemExit):
        trained("--shard 2 --tp 2")
    assert "must divide the 1 ranks" in capsys.readouterr().err


def follows_the_rules():
    mesh = init_device_mesh("cpu", (4,))
    norm, angles = torch.ops.ingot.norm.default, ingot.nn.RotaryPositionEmbedding(8)(5)
    weight, bias = (torch.randn(8, requires_grad=True) for _ in range(2))
    starts = torch.tensor([0, 0, 1, 1])

    def rotate(layout):
        return lambda x, angles, starts: ingot.nn.apply_rotary_pos_emb(x, angles, layout, starts, fused=True)

    cases = {
        "layer norm": (lambda x, weight, bias: norm(x, weight, bias, 1e-5, False)[0], [weight, bias]),
        "gelu": (ingot.nn.GELU(), []),
        "swiglu": (ingot.nn.SwiGLU(), []),
        "bshd": (rotate("bshd"), [angles, starts]),
        "sbhd": (rotate("sbhd"), [angles, starts]),
    }
    kept = {}
    for name, (function, others) in cases.items():
        plain = [torch.randn(4, 4, 4, 8).requires_grad_(), *others]
        (want := function(*plain)).sin().sum().backward()
        for axis in range(4):
            spread = [distribute_tensor(t, mesh, [Replicate() if i else Shard(axis)]) for i, t in enumerate(plain)]
            got = function(*spread)
            torch.testing.assert_close(got.full_tensor(), want)
            got.full_tensor().sin().sum().backward()
            for part, whole in zip(spread, plain):
                if whole.requires_grad:
                    torch.testing.assert_close(part.grad.full_tensor(), whole.grad, rtol=1e-4, atol=1e-4)
            if got.placements == (Shard(axis),):
                kept.setdefault(name, []).append(axis)
    return kept


def test_ops_stay_split_along_the_axes_that_allow_it(four):
    expected = {"layer norm": [0, 1, 2], "gelu": [0, 1, 2, 3], "swiglu": [0, 1, 2], "bshd": [0, 2], "sbhd": [1, 2]}
    assert four.run(follows_the_rules)[0] == expected
