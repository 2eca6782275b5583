"""torchvision's ops."""

import pytest
import torch
from exporting import agree, compiled, dim
from torchvision import ops

import ingot


def boxes(count, device="cpu"):
    """On a coarse grid, so that overlaps meet the threshold exactly, and with tied scores."""
    corners = torch.randint(0, 8, (count, 2))
    found = torch.cat([corners, corners + torch.randint(0, 7, (count, 2))], 1).float()
    return found.to(device), torch.randint(0, 50, (count,)).float().to(device)


def suppress(found, scores):
    return ops.nms(found, scores, 0.3)


def test_nms(tmp_path, device):
    count = dim(low=0, high=2000)
    package = compiled(suppress, boxes(20, device), tmp_path, device, ({0: count}, {0: count}))
    for given in (boxes(count, device) for count in (0, 1, 2, 90, 1100)):
        assert package(*given).tolist() == suppress(*given).tolist()


def regions(count, height, device="cpu"):
    """Some reach outside the image, and some are empty."""
    corners = torch.rand(count, 2) * 30 - 6
    rois = torch.cat([torch.randint(0, 2, (count, 1)), corners, corners + (torch.rand(count, 2) * 24 - 2).relu()], 1)
    return torch.randn(2, 50, height, 11, device=device), rois.to(device)


def pool(x, rois):
    return ops.roi_align(x, rois, (2, 3), 0.5, aligned=True), ops.roi_align(x, rois, (3, 2), 0.4, sampling_ratio=2)


def test_roi_align(tmp_path, device):
    package = compiled(pool, regions(5, 9, device), tmp_path, device, ({2: dim("h", 2, 64)}, {0: dim(low=2)}))
    for given in (regions(2, 2, device), regions(40, 13, device)):
        agree(package(*given), pool(*given))
    if device == "cpu":
        given[1][7, 0] = 2
        with pytest.raises(ingot.Error, match="image is out of range"):
            package(*given)


@pytest.mark.parametrize("masked", [True, False])
@torch.no_grad()
def test_deform_conv2d(masked, tmp_path, device):
    layer = ops.DeformConv2d(8, 6, (3, 2), stride=(1, 2), padding=(2, 1), dilation=(2, 1), groups=2).to(device)

    def model(x, offset):
        return layer(x, offset, offset[:, ::2].sigmoid() if masked else None)

    def inputs(height):
        return torch.randn(2, 8, height, 7, device=device), torch.randn(2, 48, height, 4, device=device) * 2

    height = dim(low=2, high=64)
    package = compiled(model, inputs(5), tmp_path, device, ({2: height}, {2: height}), validate=False)
    agree(package(*(given := inputs(9))), model(*given))


def test_they_compile_for_a_gpu(tmp_path):
    report = ingot.export(
        lambda a, b: (suppress(*a), pool(*b)), (boxes(20), regions(5, 9)), tmp_path / "m", None, ["sm_90"], tune=False
    )
    assert {"suppress_overlaps", "pool_regions"} <= set(report.kernels)
