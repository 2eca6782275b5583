"""State that a model keeps in Python: a sequence of calls gives what it gives in eager, or export names the state."""

import collections
import ctypes
import functools
import importlib
import io
import itertools
import os
import queue
import random
import types

import numpy as np
import pytest
import torch
from exporting import agree, compiled, dim, variants
from places import PLACES
from torch import nn

import ingot


def follows_eager(make, folder, device, shapes=None, sizes=(3, 3, 3, 3, 3), example=3, **options):
    """`make` gives a model as it is before any call. Export must leave its own just so."""
    exported, eager = make(), make()
    package = compiled(exported, (torch.randn(example, device=device),), folder, device, shapes, **options)
    for size in sizes:
        x = torch.randn(size, device=device)
        expected = eager(x.clone())
        agree(package(x.clone()), expected)
        agree(exported(x.clone()), expected)
    return package


def test_a_tensor_that_the_first_call_allocates_is_state_wherever_it_is_kept(tmp_path, device):
    def make():
        places = [place() for place in PLACES.values()]

        def smooth(x):
            for index, (get, put) in enumerate(places):
                put(x * index if get() is None else 0.5 * get() + x)
            return dict(zip(PLACES, (get() + 0 for get, _ in places)))

        return smooth

    package = follows_eager(make, tmp_path, device)
    fresh = ingot.load(tmp_path / "model.ingot", device)
    assert len(fresh.state_dict().keys() - {"ingot.phase"}) == len(PLACES)
    assert not any(value.any() for value in fresh.state_dict().values())
    package.reset_state()
    x = torch.randn(3, device=device)
    agree(package(x), make()(x))


class Steps(nn.Module):
    def __init__(self, step, device):
        super().__init__()
        self.step, self.device = step, device
        self.register_buffer("ema", torch.ones(3, device=device))
        self.weight = nn.Parameter(torch.full((3,), 2.0, device=device), requires_grad=False)
        self.pair = [torch.zeros(3, device=device), torch.ones(3, device=device)]
        self.window, self.log, self.flags = collections.deque(maxlen=2), [], set()
        self.calls, self.last, self.array = 0, None, np.zeros(2)

    def forward(self, x):
        return self.step(self, x)


def data_assigned(m, x):
    before = m.ema[:2]
    m.ema.data = 0.5 * m.ema + x
    m.weight.data = m.weight * 0.5
    return m.ema * m.weight, before + 0


def data_then_replaced(m, x):
    m.pair[0].data = m.pair[0] * 0.5 + 1
    m.pair[1].data = m.pair[1] + x
    m.pair[:] = m.pair[1], m.pair[0] - x
    return m.pair[0] - 2 * m.pair[1]


def swapped(m, x):
    m.pair.reverse()
    m.pair[0].add_(x)
    return m.pair[0] - 2 * m.pair[1]


def windowed(m, x):
    m.window.append(x * 2)
    return torch.stack(list(m.window)).mean(0)


def warmed_up(m, x):
    m.calls = min(m.calls + 1, 3)
    return x * m.calls


def cycled(m, x):
    m.calls = (m.calls + 1) % 3
    return x + m.calls


def flagged(m, x):
    seen = "seen" in m.flags
    m.flags.add("seen")
    m.array[0] = 1 - m.array[0]
    return x * (3 if seen else 1) + float(m.array[0])


def delayed(m, x):
    previous, m.last = m.last, x.sin()
    return x if previous is None else previous


def two_names(m, x):
    if m.last is None:
        m.last = m.other = x * 1
    m.last.add_(1)
    return m.other * 1


def deleted(m, x):
    if hasattr(m, "once"):
        x = x + m.once
        del m.once
    else:
        m.once = x * 2
    return x


@pytest.mark.parametrize(
    "step",
    [data_assigned, data_then_replaced, swapped, windowed, warmed_up, cycled, flagged, delayed, two_names, deleted],
)
def test_a_sequence_of_calls_follows_eager(tmp_path, device, step):
    follows_eager(lambda: Steps(step, device), tmp_path, device, sizes=(3,) * 7)


def counted(m, x):
    m.calls += 1
    m.log.append(x.abs().max())
    m.last = x.softmax(0)
    m.rows = getattr(m, "rows", 0) + x.shape[0]
    return x * 2


def grown_table(m, x):
    if m.last is None or m.length < x.shape[0]:
        m.last, m.length = torch.arange(x.shape[0], device=x.device).float().cos(), x.shape[0]
    return x + m.last[: x.shape[0]]


def scratch(m, x):
    if m.last is None or m.last.shape[0] < x.shape[0]:
        m.last = torch.empty_like(x)
    return torch.mul(x, 2, out=m.last[: x.shape[0]]).sum()


@pytest.mark.parametrize("step", [counted, grown_table, scratch])
def test_what_no_later_call_needs_is_no_state(tmp_path, device, step):
    package = follows_eager(lambda: Steps(step, device), tmp_path, device, ({0: dim(high=64)},), (5, 64, 1, 5))
    assert not package.state_dict()
    assert all(symbol["name"] != "phase" for variant in variants(tmp_path, device) for symbol in variant["symbols"])


def test_a_cached_function_keeps_nothing_of_the_trace(tmp_path, device):
    table = functools.lru_cache(lambda n: torch.arange(n, device=device) * 0.5)
    follows_eager(lambda: lambda x: x + table(3), tmp_path, device)
    assert type(table(3)) is torch.Tensor


def late(m, x):
    m.calls += 0.5
    return x * (2 if m.calls > 1000 else 1)


def history(m, x):
    m.log.append(x * 1)
    return x * (len(m.log) > 100)


def in_an_array(m, x):
    m.array += 1
    return x * float(m.array[0])


def through_a_tensor(m, x):
    torch.from_numpy(m.array).add_(1)
    return x


def from_data(m, x):
    previous, m.calls = m.calls, int(x.argmax())
    return x * previous


def growing(m, x):
    m.last = x if m.last is None else torch.cat([m.last, x])
    return x + m.last.sum()


def growing_unnoticed(m, x):
    m.last = x if m.last is None else torch.cat([m.last, x])
    return x * (m.last.shape[0] > 1000)


def stretched_table(m, x):
    if m.last is None or m.last.shape[0] < x.shape[0]:
        m.last = torch.arange(x.shape[0], device=x.device) / x.shape[0]
    return x + m.last[: x.shape[0]]


def last_size(m, x):
    previous, m.calls = m.calls, x.shape[0] / 2
    return x + previous


def near_enough(m, x):
    if m.last is None or m.last.shape != x.shape or not torch.allclose(m.last, x, rtol=0.05):
        m.last = x * 1
    return m.last * 2


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (late, "'calls'"),
        (history, "'log"),
        (in_an_array, "'array'"),
        (through_a_tensor, "'array'"),
        (from_data, "'calls'"),
        (growing, "'last'"),
        (growing_unnoticed, "'last'"),
        (stretched_table, "'last'"),
        (last_size, "'calls'"),
        (near_enough, "'last'"),
    ],
)
def test_state_that_no_package_can_keep_is_named(tmp_path, device, step, name):
    model = Steps(step, device)
    with pytest.raises(ingot.ExportError, match=name):
        compiled(model, (torch.randn(3, device=device),), tmp_path, device, ({0: dim(high=64)},), validate=False)
    assert (model.calls, model.last, model.log, model.array.tolist()) == (0, None, [], [0, 0])


@pytest.mark.parametrize(
    ("make", "draw", "cause"),
    [
        (lambda: itertools.count(1), next, "advances the iterator 'source'"),
        (lambda: (n for n in range(1, 9)), next, "advances the iterator 'source'"),
        (lambda: random.Random(1), lambda source: source.random(), "random numbers .'source'"),
        (lambda: np.random.default_rng(1), lambda source: source.random(), "random numbers .'source'"),
        (lambda: torch.Generator().manual_seed(1), lambda source: torch.rand((), generator=source), "[gG]enerator"),
    ],
)
def test_a_source_of_values_is_refused_and_left_where_it_was(tmp_path, make, draw, cause):
    source = make()
    with pytest.raises(ingot.ExportError, match=cause):
        compiled(lambda x: x * draw(source), (torch.ones(3),), tmp_path, "cpu")
    assert draw(source) == draw(make())


def test_the_global_random_numbers_are_refused_too(tmp_path):
    for model in (lambda x: x * random.random(), lambda x: x * np.random.rand()):
        with pytest.raises(ingot.ExportError, match="random numbers"):
            compiled(model, (torch.ones(3),), tmp_path, "cpu")


class Half:
    def __init__(self, value, device):
        self.assigned, self.written = (torch.full((3,), value + more, device=device) for more in (0, 1))
        self.scale = value


def ping_pong(m, x):
    m.a.assigned = m.a.assigned * 0.5 + x
    m.b.written += x
    m.a, m.b = m.b, m.a
    return m.a.assigned + 2 * m.b.assigned + m.a.scale * m.a.written


def untouched_but_swapped(m, x):
    m.a, m.b = m.b, m.a
    return x * m.a.assigned


def set_anew(m, x):
    m.a.written.set_(m.a.written * 0.5 + x)
    return m.a.written + x


@pytest.mark.parametrize("step", [ping_pong, untouched_but_swapped, set_anew])
@pytest.mark.parametrize("validate", [False, True])
def test_objects_take_their_tensors_along_when_they_change_places(tmp_path, device, step, validate):
    def make():
        return functools.partial(step, types.SimpleNamespace(a=Half(1.0, device), b=Half(3.0, device)))

    follows_eager(make, tmp_path, device, validate=validate)


def in_ctypes(box):
    box.value += 1
    return box.value


def in_a_stream(stream):
    stream.write("a")
    return stream.tell()


def in_the_environment(name):
    os.environ.update({name: str(count := int(os.environ.get(name, "0")) + 1)})
    return count


def in_a_queue(waiting):
    waiting.put(0)
    return waiting.qsize()


class Spent:
    count = 2


class Fresh:
    count = 1


def in_its_class(box):
    count, box.__class__ = box.count, Spent
    return count


@pytest.mark.parametrize(
    ("make", "count", "cause"),
    [
        (ctypes.c_int, in_ctypes, "state in Python .'place'"),
        (io.StringIO, in_a_stream, "state in Python .'place'"),
        (lambda: "INGOT_TEST_COUNT", in_the_environment, "environ.INGOT_TEST_COUNT"),
        (queue.SimpleQueue, in_a_queue, "queue 'place'"),
        (Fresh, in_its_class, "another class .'place"),
    ],
)
def test_state_outside_attributes_and_containers_is_named_and_put_back(tmp_path, monkeypatch, make, count, cause):
    monkeypatch.setenv("INGOT_TEST_COUNT", "0")
    place = make()
    with pytest.raises(ingot.ExportError, match=cause):
        compiled(lambda x: x * (count(place) > 100), (torch.ones(3),), tmp_path, "cpu", validate=False)
    assert count(place) == 1


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.sizes = 0, [0]

    def forward(self, x):
        self.calls += 1
        self.sizes.append(3)
        return x * float(self.calls > 100)


def test_torchscript_may_not_assign_to_its_attributes(tmp_path):
    model = torch.jit.script(nn.Sequential(Counting()).eval())
    with pytest.raises(ingot.ExportError, match=r"'0\.calls', '0\.sizes'"):
        compiled(model, (torch.ones(3),), tmp_path, "cpu", validate=False)
    assert (model[0].calls, list(model[0].sizes)) == (0, [0])


def test_a_setting_that_the_model_changes_is_put_back(tmp_path):
    def model(x):
        torch.set_float32_matmul_precision("high")
        return x + 1

    agree(compiled(model, (torch.ones(3),), tmp_path, "cpu")(torch.zeros(3)), torch.ones(3))
    assert torch.get_float32_matmul_precision() == "highest"


def test_a_model_may_not_seed_what_it_draws(tmp_path):
    def noisy(x):
        with torch.random.fork_rng([]):
            torch.manual_seed(3)
            return x + torch.randn_like(x)

    def quiet(x):
        torch.manual_seed(3)
        return x + 1

    before = torch.get_rng_state()
    with pytest.raises(ingot.ExportError, match=r"test_export_state.py:\d+: the model sets the random state"):
        compiled(noisy, (torch.ones(3),), tmp_path, "cpu")
    agree(compiled(quiet, (torch.ones(3),), tmp_path, "cpu")(torch.zeros(3)), torch.ones(3))
    assert torch.equal(torch.get_rng_state(), before)


def test_a_move_between_the_host_and_the_gpu_is_a_copy(tmp_path, gpu):
    def make():
        held = types.SimpleNamespace(table=torch.ones(3), count=torch.zeros(()), moved=False)

        def model(x):
            if not held.moved:
                held.count, held.moved = held.count.to(x.device), True
            held.count.to(x.device).add_(1)
            doubled = x * 2
            doubled.cpu().zero_()
            return held.table.cuda().add_(x) + held.table.to(x).mul_(x) + doubled * held.count

        return model

    follows_eager(make, tmp_path, gpu)


class Recurrent(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.register_buffer("h", torch.zeros(3, device=device))
        self.keys, self.length = None, 0

    def forward(self, x):
        self.h = x.sum(0) if x.shape[0] > 1 else self.h + x[0]
        return self.h * 1

    def reset(self, x):
        self.h = torch.zeros_like(x)
        return x + 0

    def prefill(self, x):
        self.keys, self.length = x.cumsum(0), 2
        return x + 1

    def decode(self, x):
        self.h = self.h + self.keys[: self.length].sum() * x
        return self.h * 1


def test_a_variant_may_assign_a_buffer_that_it_does_not_read(tmp_path, device):
    eager, example = Recurrent(device), (torch.ones(1, 3, device=device),)
    package = compiled(Recurrent(device), example, tmp_path, device, ({0: dim(high=64)},))
    for rows in (5, 1, 1, 2, 1):
        x = torch.randn(rows, 3, device=device)
        agree(package(x), eager(x))


def test_entries_share_what_they_leave_in_python(tmp_path, device):
    model, eager, names = Recurrent(device), Recurrent(device), ("decode", "prefill", "reset")
    examples = {name: (torch.ones(3, device=device),) for name in names}
    package = compiled({name: getattr(model, name) for name in names}, examples, tmp_path, device)
    with pytest.raises(ingot.InputError, match="cannot run this entry after the calls"):
        package.decode(torch.ones(3, device=device))
    for name in ("reset", "prefill", "decode", "decode", "prefill", "decode", "reset", "decode"):
        x = torch.randn(3, device=device)
        agree(getattr(package, name)(x), getattr(eager, name)(x))


def test_an_entry_that_needs_a_tensor_of_varying_size_names_it(tmp_path):
    model, x = Recurrent("cpu"), (torch.ones(3),)
    with pytest.raises(ingot.ExportError, match=r"'keys'.*fixed size"):
        entries = {"prefill": model.prefill, "decode": model.decode}
        compiled(entries, {"prefill": x, "decode": x}, tmp_path, "cpu", {"prefill": ({0: dim(high=8)},)})


def test_a_hook_keeps_state_too(tmp_path, device):
    def make():
        model, seen = nn.Tanh(), {}

        def add_the_last(module, args, result):
            last, seen["last"] = seen.get("last", 0), result
            return result + last

        model.register_forward_hook(add_the_last)
        return model

    follows_eager(make, tmp_path, device)


def test_a_custom_op_keeps_state_in_its_closure(tmp_path, device):
    names = (f"state_test::sum_{device}_{index}" for index in itertools.count())

    def make():
        total, seen = None, {}

        def remember(x):
            last, seen["last"] = seen.get("last", 0), x * 1
            return x + last

        def add_up(x: torch.Tensor) -> torch.Tensor:
            nonlocal total
            total = x * 1 if total is None else total + x
            return remember(total)

        name = next(names)
        torch.library.custom_op(name, add_up, mutates_args=())
        op = getattr(torch.ops.state_test, name.partition("::")[2]).default
        return lambda x: op(x)

    follows_eager(make, tmp_path, device)


def test_a_branch_may_not_change_python(tmp_path):
    model = Steps(lambda m, x: torch.ops.higher_order.cond(x.sum() > 0, functools.partial(cycled, m), abs, (x,)), "cpu")
    with pytest.raises(ingot.ExportError, match=r"a body of torch.cond changes 'calls'"):
        compiled(model, (torch.ones(3),), tmp_path, "cpu")


@pytest.mark.parametrize("family", ["Whisper", "T5"])
def test_a_cached_decoder_takes_the_encoder_output_of_its_first_call(tmp_path, device, family):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "d_model": 16, "pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 1}
    own = {
        "Whisper": {"encoder_layers": 1, "decoder_layers": 1, "bos_token_id": 1, "init_std": 0.3}
        | {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("attention_heads", "ffn_dim")},
        "T5": {"num_layers": 1, "num_heads": 2, "d_kv": 8, "d_ff": 16},
    }
    config = getattr(transformers, f"{family}Config")(**sizes, **own[family])
    model = getattr(transformers, f"{family}ForConditionalGeneration")(config).eval().to(device)

    def make():
        cache = transformers.EncoderDecoderCache(*(transformers.StaticCache(config, max_cache_len=n) for n in (8, 5)))
        return lambda ids, heard: model(encoder_outputs=(heard,), decoder_input_ids=ids, past_key_values=cache).logits

    def call():
        return torch.randint(50, (1, 1), device=device), torch.randn(1, 5, 16, device=device)

    package, eager = compiled(make(), call(), tmp_path, device), make()
    for arguments in (call() for _ in range(4)):
        agree(package(*arguments), eager(*arguments).detach(), 1e-3)


def test_a_call_may_import_a_module_for_the_first_time(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("FACTOR = 3\n")
    monkeypatch.syspath_prepend(tmp_path)
    weight = torch.randn(4)

    def model(x):
        return x * weight * importlib.import_module("imported_late").FACTOR

    package = compiled(model, (torch.randn(4),), tmp_path, "cpu", validate=False, tune=False)
    x = torch.randn(4)
    torch.testing.assert_close(package(x), x * weight * 3)
