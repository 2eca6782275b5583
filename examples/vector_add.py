"""The smallest case: one bare Triton launch, exported for any length and run from the package."""

import tempfile

import torch
import triton
import triton.language as tl

import ingot


@triton.jit
def add_kernel(x, y, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, mask=at < n) + tl.load(y + at, mask=at < n), mask=at < n)


def add(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    add_kernel[(triton.cdiv(x.numel(), 1024),)](x, y, out, x.numel(), BLOCK=1024)
    return out


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    length = {0: torch.export.Dim("length", max=1 << 24)}
    example = (torch.randn(100, device=device), torch.randn(100, device=device))
    with tempfile.TemporaryDirectory() as folder:
        print(ingot.export(add, example, f"{folder}/add.ingot", dynamic_shapes=(length, length)))
        model = ingot.load(f"{folder}/add.ingot")
    x, y = torch.randn(2, 5000, device=device)
    print("matches PyTorch:", torch.equal(model(x, y), x + y))


if __name__ == "__main__":
    main()
