"""Python on a size gives what it gives for that int, or export refuses. Other threads see none of the means."""

import concurrent.futures
import copy
import fractions
import functools
import logging
import math
import numbers
import threading

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from exporting import agree, compiled, dim, variants

import ingot

log = logging.getLogger(__name__)


@functools.singledispatch
def kind_of(value):
    return 0


kind_of.register(int, lambda value: 1)


def matched(n):
    match n:
        case int():
            return 1
        case _:
            return 0


SYMBOLIC = [
    lambda n: math.ceil(math.log(n) / math.log(2)),
    lambda n: int(math.log(n, 10)),
    lambda n: int(math.log10(n)),
    lambda n: int(n / 100 * 70),
    lambda n: int(n * (1 - 0.9)),
    lambda n: n // 0.1,
    lambda n: n * 0.1 + 0.2 - n * 0.1,
    lambda n: n // 3 // -2,
    lambda n: (5 - n) % -7,
    lambda n: divmod(n, 4)[1],
    lambda n: round(n, -1),
    lambda n: round(n / 8, 2),
    lambda n: (n * 2**52 + 1) / 3,
    lambda n: n * 2**52 + 1 > n * 2.0**52,
    lambda n: (2**52 * n - 1).bit_length(),
    lambda n: triton.next_power_of_2(n - 3),
    lambda n: sum([n / 10, 1e16, 0.1, -1e16]),
    lambda n: type(n) is int and type(n / 2) is float and type(n > 1) is bool and type(int(3.5)) is int,
    lambda n: set(map(type, [n, 1])) == {int} and n.__class__ is int,
    lambda n: isinstance(n, numbers.Integral) and not isinstance(n, float) and np.isscalar(n),
    lambda n: kind_of(n) + matched(n) + hasattr(n, "to_bytes"),
    lambda n: eval("int(n / 3) if type(n) is int else 0", {"n": n}),
    lambda n: copy.deepcopy([n])[0].real,
    lambda n: int(np.prod([n, 3]) * np.int64(2)) + int(np.int64(3) * n),
    lambda n: float(np.sqrt(n) / np.float64(3)),
    lambda n: isinstance(n * np.int64(2), int),
]


def test_these_stay_symbolic_and_exact(tmp_path, device):
    def model(x):
        return [function(x.shape[0]) for function in SYMBOLIC]

    package = compiled(model, (torch.ones(57, device=device),), tmp_path, device, ({0: dim("n", 1, 1100)},))
    assert len(variants(tmp_path, device)) == 1
    for n in range(1, 1101):
        x = torch.ones(n, device=device)
        assert list(map(repr, package(x))) == list(map(repr, model(x))), n


def test_kernels_and_shapes_get_the_exact_numbers(tmp_path, device):
    def model(x):
        n = len(x)
        digits = x.new_ones(math.floor(math.log(n) / math.log(10)) + 2)
        whole = x.long() * int(n / 100 * 70) + n**4 * 7919 % 1000003 + (n - 500) // -3 + (n > 100)
        return digits, whole, x[: int(n * (1 - 0.9))], x * (n / 7), torch.tensor([n * np.float64(0.1)], device=x.device)

    x = torch.rand(1100, device=device) + 1
    package = compiled(model, (x[:57],), tmp_path, device, ({0: dim("n", 1, 1100)},))
    for n in (1, 10, 20, 70, 100, 101, 1000, 1100):
        agree(package(x[:n]), model(x[:n]), 0)


def test_scalar_inputs_and_values_are_exact_too(tmp_path, device):
    def model(x, count, share):
        total = x[0].item()
        return int(count / 100 * share), count // -3, total // 0.1, not share < 1, x * int(total / 100 * 70)

    package = compiled(model, (torch.ones(2, device=device), 5, 3.0), tmp_path, device)
    for total, count, share in ((70.0, 70, 70.0), (1.0, -7, 1.5), (-0.0, 2**60 + 1, 2.5)):
        given = torch.tensor([total, -0.0], device=device), count, share
        assert repr(package(*given)) == repr(model(*given))
    with pytest.raises(ingot.InputError, match="share"):
        package(torch.ones(2, device=device), 1, math.nan)


@triton.jit
def turn(out, share):
    tl.store(out, share * math.pi * np.e)


def test_a_kernel_may_use_the_constants_of_math_and_numpy(tmp_path, device):
    def model(x):
        turn[(1,)](out := x.new_empty(()), math.log(len(x)))
        return out

    package = compiled(model, (torch.ones(5, device=device),), tmp_path, device, ({0: dim()},), validate=False)
    agree(package(torch.ones(99, device=device)).item(), math.log(99) * math.pi * math.e)


def guarded(n):
    try:
        return 10 // (n - 4)
    except ZeroDivisionError:
        return -1


def flagged(flag):
    return 1 if flag is True else 2


FIXING = {
    "str": lambda n: {"4": 2}.get(str(n), 1),
    "shape_text": lambda n: "5" in f"{torch.empty(n).shape}",
    "format": lambda n: int(f"{n:b}") + len("{:.{}f}".format(n / 3, n)),
    "hash": lambda n: {4: 2, 5.0: 3}.get(n, 1),
    "numpy": lambda n: float(np.array([n, 3]).mean() + np.float32(0.1) * n + np.log(n)),
    "others": lambda n: float(fractions.Fraction(n, 3) + math.comb(n, 2)) + (n * 2**70 % 11) + abs(n * 1j),
}


def test_these_fix_the_size_and_get_a_variant_for_each(tmp_path):
    def model(x):
        return [function(len(x)) for function in FIXING.values()]

    package = compiled(model, (torch.ones(3),), tmp_path, "cpu", ({0: dim("n", 3, 5)},))
    for n in (3, 4, 5):
        assert package(torch.ones(n)) == model(torch.ones(n))


@pytest.mark.parametrize("name", FIXING)
def test_a_wide_range_is_refused_where_the_size_is_fixed(tmp_path, name):
    line = FIXING[name].__code__.co_firstlineno
    with pytest.raises(ingot.ExportError, match=rf"cannot be covered.*test_sizes_python.py:{line}"):
        compiled(lambda x: FIXING[name](len(x)), (torch.ones(3),), tmp_path, "cpu", ({0: dim()},), validate=False)


def test_a_course_that_depends_on_a_size_is_followed(tmp_path):
    def model(x):
        return guarded(len(x)), flagged(len(x) > 6), max(2, len(x) / 4)

    package = compiled(model, (torch.ones(3),), tmp_path, "cpu", ({0: dim("n", 1, 12)},))
    for n in range(1, 13):
        assert repr(package(torch.ones(n))) == repr(model(torch.ones(n)))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda n: 1 / (n - 9), "n = 9.*ZeroDivisionError"),
        (lambda n: math.sqrt(40 - n), "n = 41.*ValueError"),
        (lambda n: math.exp(n), "n = 710.*OverflowError"),
        (lambda n: 2**n % 1000, "64 bits at n = 63"),
    ],
)
def test_what_fails_inside_the_range_fails_the_export(tmp_path, function, message):
    with pytest.raises(ingot.ExportError, match=message):
        compiled(lambda x: function(len(x)), (torch.ones(3),), tmp_path, "cpu", ({0: dim()},))


def test_a_size_in_a_message_stays_symbolic(tmp_path, capsys):
    def model(x):
        torch._assert(x.dim() == 1, f"expected one axis, got {x.shape}")
        note = "rows: " + str(len(x))
        note += f" of {len(x) / 2:.1f}"
        log.debug(note)
        log.info("%s", repr(x.shape))
        print("{} rows".format(len(x)), x.shape)  # noqa: UP032
        return x * 2

    package = compiled(model, (torch.ones(3),), tmp_path, "cpu", ({0: dim()},), validate=False)
    assert len(variants(tmp_path, "cpu")) == 1
    assert "3 rows torch.Size([3])" in capsys.readouterr().out
    agree(package(torch.ones(77)), torch.full((77,), 2.0))


def as_another_thread_sees_it():
    return math.sqrt, math.log, np.prod, triton.next_power_of_2.fn, torch.SymInt.__mul__, torch.SymInt.__repr__


def test_other_threads_see_the_real_builtins_and_math(tmp_path):
    before, names, seen = as_another_thread_sees_it(), set(globals()), []
    inside, done = threading.Event(), threading.Event()

    def loaded(x):
        """Also the model calls it, and then `max` must pass sizes through."""
        try:
            max(x, None)
        except TypeError as error:
            return error.__traceback__.tb_next

    def watch():
        inside.wait(60)
        seen.append((as_another_thread_sees_it(), loaded(1), globals().get("max")))
        done.set()

    def meet():
        inside.set()
        done.wait(60)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        watcher = pool.submit(watch)
        # Export would take events that the model can reach for its state.
        model = functools.partial(lambda call, x: (loaded(len(x)), call(), max(len(x), 5))[2], meet)
        package = compiled(model, (torch.ones(3),), tmp_path, "cpu", ({0: dim()},), validate=False)
        watcher.result()
    assert seen == [(before, None, None)]
    assert set(globals()) == names
    assert package(torch.ones(9)) == 9
