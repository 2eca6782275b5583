"""A loaded model among PyTorch's own threads, captures and pinned memory."""

import subprocess
import sys
import textwrap
import threading

import pytest
import torch

import ingot

BUSY_CYCLES = 200_000_000


def load(model, inputs, folder, **options):
    ingot.export(model, inputs, folder / "model.ingot", tune=False, validate=False)
    return ingot.load(folder / "model.ingot", "cuda", **options)


def whole_numbers(*sizes):
    """Their products are exact in any order of summation."""
    return torch.randint(-1, 2, sizes, device="cuda").bfloat16()


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Buffer(torch.randn(4096, device="cuda"))

    def forward(self, x):
        return (x * self.scale).cumsum(0).flip(0) + x


def test_batches_from_recycled_pinned_memory_each_give_their_own_result(gpu, tmp_path):
    def add(x, batch):
        return x + batch.to(x.device, non_blocking=True)

    x, batches = torch.randn(50_000, device=gpu), torch.randn(6, 50_000)
    model = load(add, (x, batches[0]), tmp_path)
    for _ in range(2):
        torch.cuda._sleep(BUSY_CYCLES)
        results = [model(x, batch.pin_memory()) for batch in batches]
    assert torch.equal(torch.stack(results), x + batches.cuda())


def test_a_graph_replays_after_its_model_has_gone(gpu, tmp_path):
    net, x = Scaled(), torch.randn(4096, device=gpu)
    model = load(net, (x,), tmp_path)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = model(x)
    del model
    usurper = ingot.load(tmp_path / "model.ingot", gpu)
    usurper.update_weights({"scale": torch.zeros(4096)})
    x.normal_()
    graph.replay()
    torch.testing.assert_close(out, net(x), atol=1e-3, rtol=1e-3)


def test_a_model_may_work_and_go_during_an_unrelated_capture(gpu, tmp_path):
    net, x = Scaled(), torch.randn(4096, device=gpu)
    model = load(net, (x,), tmp_path)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        model(x)
    x * 2
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        model.reset_state()
        del model
        ingot.load(tmp_path / "model.ingot", gpu)
        out = x * 2
    graph.replay()
    assert torch.equal(out, x * 2)


def test_a_capture_of_random_numbers_is_refused(gpu, tmp_path):
    x = torch.zeros(64, device=gpu)
    model = load(lambda x: x + torch.rand_like(x), (x,), tmp_path)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x + 1
        with pytest.raises(ingot.Error, match="random numbers"):
            model(x)


def products(x, w):
    """Enough steps for a graph. The last is cuBLASLt's."""
    return ((x @ w).sign() @ w).sign() @ w


def test_a_thread_may_synchronise_while_library_calls_are_served(gpu, tmp_path):
    xs, w = [whole_numbers(2048, 1024) for _ in range(3)], whole_numbers(1024, 1024)
    ingot.export(products, (xs[0], w), tmp_path / "model.ingot", tune=False, validate=False)
    expected = [products(x, w) for x in xs]
    stop, errors = threading.Event(), []

    def synchronise():
        while not stop.is_set():
            try:
                torch.cuda.synchronize()
            except RuntimeError as error:
                errors.append(error)

    (bystander := threading.Thread(target=synchronise)).start()
    try:
        model = ingot.load(tmp_path / "model.ingot", gpu)
        assert all(torch.equal(model(xs[i % 3], w), expected[i % 3]) for i in range(300))
    finally:
        stop.set()
        bystander.join()
    assert not errors


def test_graphs_hold_library_calls_only_while_no_other_thread_could_synchronise(gpu, tmp_path):
    x, w = whole_numbers(2048, 1024), whole_numbers(1024, 1024)
    ingot.export(products, (x, w), tmp_path / "model.ingot", tune=False, validate=False)
    script = """
        import sys, threading, torch, tqdm, ingot
        x, w = (torch.ones(rows, 1024, device="cuda", dtype=torch.bfloat16) for rows in (2048, 1024))
        def direct(**options):
            model = ingot.load(sys.argv[1], "cuda", **options)
            assert (model(x, w) == 1024).all()
            return model.stats()["direct_launches"] > 0
        print(direct(), direct(sole_thread=False))
        tqdm.tqdm(disable=True)
        print(threading.active_count(), direct())
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        print(direct(), direct(sole_thread=True))
    """
    command = [sys.executable, "-c", textwrap.dedent(script), tmp_path / "model.ingot"]
    assert subprocess.check_output(command, text=True).split() == ["False", "True", "2", "False", "True", "False"]
