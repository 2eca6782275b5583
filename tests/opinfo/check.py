"""Exports an op's samples, and compares the package with eager PyTorch. Export's own validation is off."""

import dataclasses
import pathlib
import tempfile
import traceback

import torch
from samples import Sample, roomy, spread
from torch.export import Dim
from torch.utils import _pytree as pytree

import ingot

TOLERANCE = 1e-4
_OTHER_SIZES = (lambda n: n + 3, lambda n: 1, lambda n: 0)


@dataclasses.dataclass
class Case:
    """`expected` holds eager's results, then its inputs after the call. `exact` is false for arbitrary values."""

    sample: Sample
    expected: list
    exact: bool

    def verdict(self, status, detail=""):
        return {"sample": str(self.sample), "status": status, "exact": self.exact, "detail": detail}


def _generators(device):
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device == "cuda" else [])]


def _cases(samples, device):
    """Leaves out the samples that eager itself refuses."""
    for sample in samples:
        before = _generators(device)
        try:
            tensors = sample.fresh()
            expected = pytree.tree_leaves((sample(tensors), tensors))
        except Exception:
            continue
        drew = not all(map(torch.equal, before, _generators(device)))
        yield Case(sample, expected, not drew and "empty" not in sample.op.name)


def _compare(got, expected, exact):
    assert len(got) == len(expected), f"{len(got)} results, where eager gives {len(expected)}"
    for index, (ours, theirs) in enumerate(zip(got, expected)):
        assert isinstance(ours, torch.Tensor) == isinstance(theirs, torch.Tensor), f"result {index} is a {type(ours)}"
        if isinstance(theirs, torch.Tensor):
            described = [f"{t.dtype} {list(t.shape)}" for t in (ours, theirs)]
            assert described[0] == described[1], "result {} is {}, where eager gives {}".format(index, *described)
        if exact:
            real = theirs.is_floating_point() if isinstance(theirs, torch.Tensor) else isinstance(theirs, float)
            bound = TOLERANCE if real else 0
            torch.testing.assert_close(ours, theirs, rtol=bound, atol=bound, equal_nan=True, check_device=False)


def _judge(case, got):
    try:
        _compare(got, case.expected, case.exact)
    except (AssertionError, TypeError) as error:
        return case.verdict("wrong", str(error))
    return case.verdict("match")


def _export(cases, device, dynamic):
    def function(groups):
        return [case.sample(tensors) for case, tensors in zip(cases, groups)]

    groups = [case.sample.fresh() for case in cases]
    shapes = (pytree.tree_map(lambda t: [Dim.AUTO] * t.ndim, groups),) if dynamic else None
    target = "cpu" if device == "cpu" else "sm_{}{}".format(*torch.cuda.get_device_capability())
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "op.ingot")
        ingot.export(function, (groups,), path, shapes, [target], validate=False, tune=False)
        return ingot.load(path, device)


def _run(model, cases):
    groups = [case.sample.fresh() for case in cases]
    # With no tensor to go by, a package gives arrays of its own.
    results = pytree.tree_map_only(lambda x: hasattr(x, "__dlpack__"), torch.from_dlpack, model(groups))
    return [_judge(case, pytree.tree_leaves(got)) for case, *got in zip(cases, results, groups, strict=True)]


def _failure(case, error):
    status = {ingot.ExportError: "refused", ingot.InputError: "rejected"}.get(type(error), "crash")
    trace = "".join(traceback.format_exception(error.__cause__ or error, limit=-8, chain=False))
    return case.verdict(status, f"{type(error).__name__}: {error}"[:1000]) | {"trace": trace[-3000:]}


def _together(cases, device):
    try:
        return _run(_export(cases, device, dynamic=False), cases) if cases else []
    except Exception as error:
        if len(cases) == 1 or not is_healthy(device):
            return [_failure(case, error) for case in cases]
        together = _failure(cases[0], error)
    apart = [verdict for case in cases for verdict in _together([case], device)]
    # A failure that only the joint export shows is a failure too.
    return [*apart, together] if all(verdict["status"] == "match" for verdict in apart) else apart


def _dynamic(case, device):
    """The example's sizes must run. Others may be turned away, since `Dim.AUTO` promises no range."""
    try:
        model = _export([case], device, dynamic=True)
        verdicts = _run(model, [case])
    except Exception as error:
        return [_failure(case, error)]
    # Tensors of indices cannot be resized blindly.
    if all(tensor.is_floating_point() for tensor in case.sample.tensors):
        for other in _cases(map(case.sample.resized, _OTHER_SIZES), device):
            try:
                verdicts += _run(model, [other])
            except ingot.InputError:
                continue
            except Exception as error:
                verdicts.append(_failure(other, error))
    return verdicts


def is_healthy(device):
    try:
        return bool(torch.ones((), device=device))
    except RuntimeError:
        return False


@torch.no_grad()
@torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
def check(name, device, *, dynamic, count, seed):
    """A verdict for each sample that was run."""
    torch.manual_seed(seed)
    if dynamic:
        return [verdict for case in _cases(roomy(name, device, seed), device) for verdict in _dynamic(case, device)]
    return _together(list(_cases(spread(name, device, count, seed), device)), device)
