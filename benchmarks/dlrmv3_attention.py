"""Times DLRMv3's attention kernel, and counts only the products that its mask keeps."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import torch
import triton

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))

import dlrmv3
from dlrmv3 import kernels, plain
from dlrmv3.model import offsets_of

CONFIG = dlrmv3.Config()
# Against fp32. Rounding the weights and the result to bf16 gives about 0.002.
TOLERANCE = 0.01


def measure(users: int, history: int, candidates: int) -> str:
    prefix, length = 1 + history, 1 + history + candidates
    uvqk = torch.randn(users * length, 4 * CONFIG.width, device="cuda").bfloat16()
    scale = torch.full((users,), 1 / length, device="cuda")
    offsets = kernels.Offsets(
        *(offsets_of(torch.full((users,), count, device="cuda"), users * count) for count in (history, candidates))
    )

    def run() -> torch.Tensor:
        return kernels.attention(uvqk, scale, offsets, CONFIG.heads)

    parts = (sequence.float().chunk(4, 1) for sequence in uvqk.chunk(users))
    expected = torch.cat([plain.attend(q, k, v, prefix, CONFIG.heads) for _, v, q, k in parts]) / length
    error = float((run() - expected).norm() / expected.norm())
    if not error <= TOLERANCE:
        raise ValueError(f"wrong results: relative error {error}")
    seconds = triton.testing.do_bench(run, return_mode="median") / 1e3
    pairs = users * (prefix * (prefix + 1) // 2 + candidates * (prefix + 1))
    rate = 4 * CONFIG.width * pairs / seconds / 1e12
    return f"| {users} | {history:,} | {candidates:,} | {seconds * 1e6:,.0f} | {rate:.0f} | {error:.4f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    torch.manual_seed(0)
    print(f"card {torch.cuda.get_device_name()}, torch {torch.__version__}, triton {triton.__version__}")
    print("| Users | History | Candidates | µs | TFLOP/s | Relative error |\n|--:|--:|--:|--:|--:|--:|")
    for sizes in ((1, 7000, 2048), (10, 7000, 2048), (10, 1000, 256)):
        print(measure(*sizes), flush=True)


if __name__ == "__main__":
    main()
