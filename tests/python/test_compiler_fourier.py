"""Fourier transforms, of short, long, prime and varying lengths."""

import pytest
import torch
from exporting import agree, compiled, dim
from interpreting import interpreted
from torch import fft

import ingot

TRANSFORMS = {
    "real": lambda x: fft.rfft(x, dim=1),
    "whole": lambda x: fft.fft(x, n=9, norm="ortho"),
    "complex": lambda x: fft.ifft(torch.complex(x, x.flip(0)), dim=0),
    "to an even length": lambda x: fft.irfft(torch.complex(x, x.flip(0))),
    "to an odd length": lambda x: fft.irfft(torch.complex(x, x.flip(0)), n=7, dim=1, norm="forward"),
    "two axes": lambda x: fft.irfft2(fft.rfft2(x, dim=(2, 0)) * 1j, dim=(2, 0)),
    "other strides": lambda x: fft.fft2(torch.complex(x, -x).mT),
    "viewed": lambda x: fft.irfft2(fft.rfft2(x)).view(3, 30),
    "every axis": lambda x: fft.fftshift(fft.fftn(x)),
    "hermitian": lambda x: fft.hfft(fft.ihfft(x) * 1j),
    "one point": lambda x: fft.rfft(x[..., :1]),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_short_transforms(name):
    model, x = TRANSFORMS[name], torch.randn(3, 5, 6)
    agree(interpreted(model, (x,))(x), [model(x)], 1e-5)


def there_and_back(x):
    spectrum = fft.rfft(x, norm="ortho")
    return spectrum, fft.irfft(spectrum * 1j, n=x.shape[-1], norm="ortho")


@pytest.mark.parametrize("length", [600, 521], ids=["factors", "prime"])
def test_long_transforms(length):
    x = torch.randn(2, length)
    agree(interpreted(there_and_back, (x,))(x), there_and_back(x), 1e-5)


def test_a_length_that_varies(tmp_path, device):
    def model(x):
        return fft.rfft(x, norm="ortho")

    package = compiled(model, (torch.randn(2, 50, device=device),), tmp_path, device, ({1: dim(low=4, high=60000)},))
    for length in (4, 127, 50021):
        agree(package(x := torch.randn(2, length, device=device)), model(x), 2e-5)


def filtered(x):
    window = torch.hann_window(400, device=x.device)
    spectrum = torch.stft(x, 400, 160, window=window, return_complex=True)
    return spectrum.abs() ** 2, torch.istft(spectrum * spectrum.abs().tanh(), 400, 160, window=window)


def test_stft_and_its_inverse_at_any_length(tmp_path, device):
    shapes = ({1: dim(low=800, high=480000)},)
    package = compiled(filtered, (torch.randn(2, 1600, device=device),), tmp_path, device, shapes)
    for length in (800, 4321):
        agree(package(x := torch.randn(2, length, device=device)), filtered(x), 1e-3)


def test_a_transform_compiles_for_a_gpu(tmp_path):
    report = ingot.export(lambda x: fft.rfft(x).abs(), (torch.randn(2, 1024),), tmp_path / "m", None, ["sm_90"])
    assert report.kernels
