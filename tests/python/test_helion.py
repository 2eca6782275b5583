"""Helion's kernels, unedited, against plain PyTorch."""

import pytest
import torch
from exporting import agree, compiled, dim, kernels

import ingot

helion = pytest.importorskip("helion")
hl = pytest.importorskip("helion.language")


@helion.kernel(config=helion.Config(block_sizes=[4]))
def softmax(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    for rows in hl.tile(x.size(0)):
        out[rows, :] = torch.softmax(x[rows, :], -1)
    return out


@helion.kernel(static_shapes=False, dot_precision="ieee", autotune_effort="none")
def affine(x: torch.Tensor, weight: torch.Tensor, shift: int, scale: float = 0.5) -> torch.Tensor:
    out = torch.empty([x.size(0), weight.size(1)], dtype=x.dtype, device=x.device)
    for rows, columns in hl.tile(out.size()):
        sums = hl.zeros([rows, columns], dtype=torch.float32)
        for depth in hl.tile(x.size(1)):
            sums = torch.addmm(sums, x[rows, depth], weight[depth, columns])
        out[rows, columns] = sums * scale + shift
    return out


@helion.kernel(static_shapes=False, autotune_effort="none")
def scaled_mean(x: torch.Tensor, factor: hl.constexpr) -> torch.Tensor:
    width, out = hl.specialize(x.size(1)), x.new_empty(x.size(0))
    for rows in hl.tile(x.size(0)):
        out[rows] = x[rows, :].sum(-1) / width * factor
    return out


def test_one_kernel_serves_every_size_and_helions_caches_are_left_alone(tmp_path, device):
    weight = torch.randn(40, 24, device=device)

    def model(x):
        return affine(softmax(x * 2), weight, shift=len(x))

    before = dict(softmax._bound_kernels)
    package = compiled(model, (torch.randn(9, 40, device=device),), tmp_path, device, ({0: dim()},))
    assert softmax._bound_kernels == before
    assert {"_helion_affine"} <= {kernel["name"] for kernel in kernels(tmp_path, device)}
    for rows in (1, 2, 31, 130):
        x = torch.randn(rows, 40, device=device)
        agree(package(x), (x * 2).softmax(-1) @ weight * 0.5 + rows)


def test_a_number_that_the_kernel_specialises_gets_variants(tmp_path, device):
    shapes = ({0: dim("rows", 2, 3), 1: dim("width", 5, 6)},)
    package = compiled(
        lambda x: scaled_mean(x, len(x)), (torch.randn(2, 5, device=device),), tmp_path, device, shapes, validate=False
    )
    for size in ((2, 5), (3, 5), (2, 6), (3, 6)):
        agree(package(x := torch.randn(size, device=device)), x.mean(1) * size[0])


def test_what_helions_trace_assumed_of_a_size_is_a_guard(tmp_path):
    @helion.kernel(config=helion.Config(block_sizes=[4]))
    def narrowed(x: torch.Tensor) -> torch.Tensor:
        part = x[:4]
        out = torch.empty_like(part)
        for rows in hl.tile(part.size(0)):
            out[rows] = part[rows] * 2
        return out

    package = compiled(lambda x: narrowed(x), (torch.randn(9),), tmp_path, "cpu", ({0: dim(low=2, high=64)},))
    for size in (2, 3, 4, 33):
        agree(package(x := torch.randn(size)), x[:4] * 2)


def test_it_compiles_for_a_gpu(tmp_path):
    ingot.export(
        lambda x: softmax(x),
        (torch.randn(9, 40),),
        tmp_path / "m.ingot",
        ({0: dim(low=2)},),
        ["sm_90"],
        tune=False,
        validate=False,
    )
    assert (tmp_path / "m.ingot").exists()
