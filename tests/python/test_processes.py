"""Ctrl-C, and forked children."""

import os
import signal
import threading
import time

import numpy as np
import packages
import pytest
import torch
import triton
import triton.language as tl
from exporting import agree, compiled
from packages import Entry

import ingot


def interrupted(call):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    (timer := threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            call()
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)


def test_ctrl_c_ends_a_loop_of_steps(tmp_path, device):
    def count_down(x):
        return torch.while_loop(lambda v: v.sum() != 0, lambda v: (v - 1,), (x,))[0]

    model = compiled(count_down, (x := torch.tensor([3.0], device=device),), tmp_path, device)
    interrupted(lambda: model(x + 0.5))
    agree(model(x + 4), x * 0)


@triton.jit
def _count_down(pointer, out):
    value = tl.load(pointer + tl.program_id(0))
    while value != 0:
        value -= 1
    tl.store(out + tl.program_id(0), value)


def test_ctrl_c_ends_a_loop_in_a_kernel_on_the_cpu(tmp_path):
    def count_down(x):
        _count_down[(len(x),)](x, out := torch.empty_like(x))
        return out

    model = compiled(count_down, (x := torch.ones(64),), tmp_path, "cpu")
    interrupted(lambda: model(x + torch.arange(64).eq(63) / 2))
    agree(model(x), x * 0)


@pytest.fixture
def busy(tmp_path):
    """A model that another thread is inside of, holding its state."""
    entry, inside, release = Entry(), threading.Event(), threading.Event()
    entry.host("wait", x := entry.tensor("x", size=3))
    entry.copy(x, entry.weight(0, 3))
    path = packages.write(tmp_path / "busy", entry, weights={"last": np.zeros(3, np.float32)}, state=["last"])
    model = ingot.load(path, "cpu", host_ops={"wait": lambda x: (inside.set(), release.wait(60)) and x})
    (thread := threading.Thread(target=model, args=(np.ones(3, np.float32),))).start()
    inside.wait(60)
    yield model
    release.set()
    thread.join()
    assert model.state_dict()["last"].tolist() == [1] * 3


def test_ctrl_c_ends_a_wait_for_another_thread(busy):
    for call in lambda: busy(torch.zeros(3)), busy.reset_state, lambda: busy.update_weights({"last": torch.zeros(3)}):
        interrupted(call)


def in_child(work):
    """What `work` returns or raises in a forked child, as text."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL), signal.alarm(30)
            os.write(writer, str(work()).encode())
        except ingot.Error as error:
            os.write(writer, str(error).encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        assert os.waitpid(child, 0)[1] == 0
        return pipe.read()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_is_refused_a_model_that_was_in_use_and_can_load_another(tmp_path, busy):
    x, path = np.ones(3, np.float32), packages.memory(tmp_path / "model.ingot")
    (idle := ingot.load(path, "cpu"))(x * 2)
    for use in lambda: busy(x), busy.new_state, lambda: busy.update_weights({"last": x}):
        assert "forked while another thread was using the model" in in_child(use)
    assert in_child(lambda: (idle(x).tolist(), ingot.load(path, "cpu").bias()[2].item())) == "([2.0, 2.0, 2.0], 2.0)"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_works_or_is_refused_whenever_the_fork_comes(tmp_path):
    model, x = compiled(lambda x: x * 2, (torch.ones(1 << 18),), tmp_path, "cpu"), np.ones(1 << 18, np.float32)
    path, stop = tmp_path / "model.ingot", threading.Event()

    def work():
        while not stop.is_set():
            model(x), ingot.load(path, "cpu"), time.sleep(0.001)

    (thread := threading.Thread(target=work)).start()
    try:
        found = [in_child(lambda: ingot.load(path, "cpu")(x)[-1] + model(x)[-1]) for _ in range(25)]
    finally:
        stop.set()
        thread.join()
    assert all(text == "4.0" or "forked while" in text for text in found), found
    assert in_child(lambda: model(x)[-1]) == "2.0"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_is_refused_its_parents_gpu(tmp_path, gpu):
    model = ingot.load(packages.memory(tmp_path / "model.ingot"), gpu)
    assert "start processes with 'spawn'" in in_child(model.reset_state)
