"""`torch.cond` and `torch.while_loop` on the device's values, which a GPU decides without the host."""

import pytest
import torch
from exporting import agree, compiled, dim, launch_early


def branches(x, w):
    def positive(x):
        return torch.cond(x[0, 0] > 0, lambda x: (x @ w).relu() @ w, lambda x: x.flip(0) * 2, (x,))

    return torch.cond(x.sum() > 0, positive, lambda x: x.cos() @ w, (x,)) + x


def collatz(x):
    def step(turns, x):
        odd = torch.cond(x[0] % 2 == 1, lambda x: 3 * x + 1, lambda x: x // 2, (x,))
        return turns + 1, odd

    return torch.while_loop(lambda turns, x: x[0] != 1, step, (x.new_zeros(()), x))


def collatz_in_python(x):
    turns = 0
    while x[0] != 1:
        turns, x = turns + 1, 3 * x + 1 if x[0] % 2 else x // 2
    return x.new_tensor(turns), x


@pytest.mark.parametrize("early", [False, True])
def test_nested_branches(device, early, tmp_path, monkeypatch):
    if early and device != "cpu":
        launch_early(monkeypatch, "first")
    w = torch.randn(24, 24, device=device) / 5
    model = compiled(branches, (torch.randn(5, 24, device=device), w), tmp_path, device, [{0: dim(low=2)}, None])
    given = [torch.randn(rows, 24, device=device) for rows in (2, 5, 300) for _ in range(8)]
    for x, got in zip(given, [model(x, w) for x in given]):
        first = (x @ w).relu() @ w if x[0, 0] > 0 else x.flip(0) * 2
        agree(got, (first if x.sum() > 0 else x.cos() @ w) + x)


def test_a_loop_with_a_branch(device, tmp_path):
    model = compiled(collatz, (torch.tensor([6, 1, 2], device=device),), tmp_path, device, [{0: dim(low=2)}])
    # The last takes 949 turns.
    for start in (1, 2, 27, 63_728_127):
        x = torch.tensor([start, start, *range(start % 5)], device=device)
        agree(model(x), collatz_in_python(x), 0)
    assert device == "cpu" or model.stats()["direct_launches"] < 50


def test_a_branch_does_not_wait_for_the_gpu(gpu, tmp_path):
    x, w = torch.randn(5, 24, device=gpu), torch.randn(24, 24, device=gpu)
    model = compiled(branches, (x, w), tmp_path, gpu)
    expected = model(x, w)
    torch.cuda._sleep(2_000_000_000)
    got = model(x, w)
    assert not torch.cuda.current_stream().query()
    agree(got, expected, 0)
