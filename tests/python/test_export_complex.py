"""Complex numbers, as rotary embeddings and spectrograms use them."""

import pytest
import torch
from exporting import agree, compiled, dim
from torch import nn

import ingot


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("turns", torch.polar(torch.ones(32, 4), torch.randn(32, 4)))

    def forward(self, x, positions):
        pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
        in_order = pairs * self.turns[: x.shape[0]].view(-1, 1, 4)
        return torch.view_as_real(in_order).flatten(2).type_as(x), pairs * self.turns[positions][:, None]


def test_rotary_embedding(tmp_path, device):
    def inputs(length):
        return torch.randn(length, 3, 8, device=device), torch.randint(32, (length,), device=device)

    model, length = Rotary().to(device), dim(high=32)
    package = compiled(model, inputs(5), tmp_path, device, ({0: length}, {0: length}))
    for given in map(inputs, (1, 7, 32)):
        agree(package(*given), model(*given))


def test_arithmetic_and_views(tmp_path, device):
    def model(z, x):
        w = torch.complex(x, 2 * x).transpose(-1, 0)
        total = torch.sub(z * (1 - 2j), w, alpha=3) + x.T
        total.imag.mul_(2)
        return total.permute(-1, 0)[1:], total[:, -1].angle(), total.abs(), x.cfloat(), torch.polar(x, x), z.clone()

    inputs = torch.randn(3, 4, dtype=torch.complex64, device=device), torch.randn(4, 3, device=device)
    agree(compiled(model, inputs, tmp_path, device)(*inputs), model(*inputs))


def test_what_a_package_cannot_hold_is_refused(tmp_path):
    z = torch.randn(3, dtype=torch.complex64)
    lazy = z.conj()
    with pytest.raises(ingot.ExportError, match="resolve_conj"):
        compiled(lambda x: x * lazy, (z,), tmp_path, "cpu", validate=False)
    with pytest.raises(ingot.ExportError, match="complex128"):
        compiled(lambda x: x, (z.cdouble(),), tmp_path, "cpu", validate=False)


def test_a_host_op_may_give_and_take_complex_numbers(tmp_path, device):
    def model(x):
        spectrum = torch.stft(x, 16, window=torch.hann_window(16, device=x.device), return_complex=True)
        return spectrum.abs() ** 2, torch.fft.irfft(torch.fft.rfft(x) * 1j)

    x = torch.randn(2, 64, device=device)
    agree(compiled(model, (x,), tmp_path, device, host_ops=["aten::_fft_r2c", "aten::_fft_c2r"])(x), model(x))
