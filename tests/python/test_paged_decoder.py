"""The exported decode step, driven from C++, against the same weights in plain PyTorch."""

import subprocess

import paged_decoder
import pytest
import torch
from exporting import target
from paging import kept_tokens
from programs import example_program

import ingot

CONFIG = paged_decoder.Config(300, 2, heads=4, kv_heads=2, head_dim=16, pages=110, page_size=4, dtype=torch.float32)


def test_cpp_generates_what_plain_pytorch_allows(device, tmp_path):
    model = paged_decoder.PagedDecoder(CONFIG).to(device)
    path = tmp_path / "paged.ingot"
    report = paged_decoder.export(model, path, [target(device)], tune=False)
    assert not report.notes and not model.blocks[0].cache.any()
    # The last is long enough to be split, and needs the pages that the others give back.
    prompts = [torch.randint(300, (length,)).tolist() for length in (1, 6, 30, 400)]

    def run(*options):
        words = [",".join(map(str, prompt)) for prompt in prompts]
        return subprocess.run(
            [example_program("generate_paged"), path, *options, *words], capture_output=True, text=True
        )

    def generated(top_k, top_p, seed):
        done = run("20", str(top_k), str(top_p), str(seed))
        assert done.returncode == 0, done.stderr
        lines = [list(map(int, line.split())) for line in done.stdout.splitlines()]
        assert [line[:-20] for line in lines] == prompts
        for line in lines:
            probs = model.plain_logits(torch.tensor(line, device=device))[-21:-1].softmax(1)
            assert kept_tokens(probs, top_k, top_p, slack=1e-4)[range(20), line[-20:]].all()
        return lines

    greedy, drawn = generated(1, 1.0, 1), generated(8, 0.7, 1)
    assert greedy != drawn and drawn == generated(8, 0.7, 1) != generated(8, 0.7, 2**40)
    assert "no free page" in run("60", "1", "1", "0").stderr

    # A package has no host to check a page table on, so its kernels do.
    if device == "cpu":
        tables = [torch.tensor(x, dtype=torch.int32) for x in ([5], [0, 2], [110, 0], [1])]
        with pytest.raises(ingot.DeviceError, match="a page index is outside the cache"):
            ingot.load(path, device)(*tables, 1, 1.0, 0, 0)
