"""Exports an op's samples, and compares the package with eager PyTorch. Export's own validation is off."""

import dataclasses
import functools
import math
import traceback

import routes
import samples
import torch
import variations
from torch.export import Dim
from torch.utils import _pytree as pytree

import ingot

_TOLERANCE = 1e-4
# Two units in the last place.
_BFLOAT16_TOLERANCE = 2**-6
# The most elements of a tensor that the interpreter gets through quickly.
_INTERPRETED = 5000
_OTHER_SIZES = (lambda n: n + 3, lambda n: 1, lambda n: 0)
_VARIATIONS = {"strided": variations.strided, "edges": variations.edges, "gradients": variations.gradient}
# Which of two zeros these give depends, in eager, on the device and on an element's place.
_EITHER_ZERO = (
    "max",
    "min",
    "maximum",
    "minimum",
    "fmax",
    "fmin",
    "clamp_max",
    "clamp_min",
    "nn.functional.softshrink",
)


@dataclasses.dataclass
class Case:
    """`expected` holds eager's results, then its inputs after the call. `exact` is false for arbitrary values."""

    sample: samples.Sample
    expected: list
    exact: bool

    def verdict(self, status, detail=""):
        return {"sample": str(self.sample), "status": status, "exact": self.exact, "detail": detail}


def _generators(device):
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device == "cuda" else [])]


def _eager(sample):
    tensors = sample.fresh()
    return pytree.tree_leaves((sample(tensors), tensors))


def _cases(found, device):
    """Leaves out the samples that eager itself refuses."""
    for sample in found:
        before = _generators(device)
        try:
            expected = _eager(sample)
        except Exception:
            continue
        drew = not all(map(torch.equal, before, _generators(device)))
        yield Case(sample, expected, not drew and "empty" not in sample.op.name)


def _is_real(value):
    return value.is_floating_point() or value.is_complex() if torch.is_tensor(value) else isinstance(value, float)


def _is_bfloat16(value):
    return getattr(value, "dtype", None) == torch.bfloat16


def _nearest(ours, theirs, case, index):
    """Eager rounds a bfloat16 after each op, and a kernel need not. So eager's float32 result is right too."""
    try:
        wide = _eager(case.sample.mapped(lambda t: t.float() if _is_bfloat16(t) else t))[index].to(theirs)
    except RuntimeError:
        return theirs
    return torch.where(ours.isclose(wide, _BFLOAT16_TOLERANCE, _BFLOAT16_TOLERANCE, equal_nan=True), wide, theirs)


def _compare(got, case):
    op, rough = case.sample.op, any(map(_is_bfloat16, case.expected))
    assert len(got) == len(case.expected), f"{len(got)} results, where eager gives {len(case.expected)}"
    for index, (ours, theirs) in enumerate(zip(got, case.expected)):
        assert torch.is_tensor(ours) == torch.is_tensor(theirs), f"result {index} is a {type(ours)}"
        if torch.is_tensor(theirs):
            described = [f"{t.dtype} {list(t.shape)}" for t in (ours, theirs)]
            assert described[0] == described[1], "result {} is {}, where eager gives {}".format(index, *described)
            ours = ours.to(theirs.device)
        if not case.exact:
            continue
        bound = (_BFLOAT16_TOLERANCE if rough else _TOLERANCE) if _is_real(theirs) else 0
        if _is_bfloat16(theirs) and not ours.allclose(theirs, bound, bound, equal_nan=True):
            theirs = _nearest(ours, theirs, case, index)
        torch.testing.assert_close(ours, theirs, rtol=bound, atol=bound, equal_nan=True)
        if variations.is_elementwise(op) and op.name not in _EITHER_ZERO and bound and not theirs.is_complex():
            flipped = (ours == 0) & (theirs == 0) & (ours.signbit() != theirs.signbit())
            assert not flipped.any(), f"the zeros at {flipped.nonzero()[:4].tolist()} have the other sign"


def _judge(case, got):
    try:
        _compare(got, case)
    except (AssertionError, TypeError) as error:
        return case.verdict("wrong", str(error))
    return case.verdict("match")


def _export(found, options, *, dynamic=False, build=routes.build):
    def function(groups):
        return [sample(tensors) for sample, tensors in zip(found, groups)]

    groups = [sample.fresh() for sample in found]
    shapes = (pytree.tree_map(lambda t: [Dim.AUTO] * t.ndim, groups),) if dynamic else None
    return build(function, groups, shapes, options)


def _run(model, cases):
    groups = [case.sample.fresh() for case in cases]
    results = model(groups)
    return [_judge(case, [*got, *tensors]) for case, got, tensors in zip(cases, results, groups, strict=True)]


def _failure(case, error):
    status = {ingot.ExportError: "refused", ingot.InputError: "rejected"}.get(type(error), "crash")
    trace = "".join(traceback.format_exception(error.__cause__ or error, limit=-8, chain=False))
    return case.verdict(status, f"{type(error).__name__}: {error}"[:1000]) | {"trace": trace[-3000:]}


def _together(cases, options):
    try:
        return _run(_export([case.sample for case in cases], options), cases) if cases else []
    except Exception as error:
        if len(cases) == 1 or not is_healthy(options.device):
            return [_failure(case, error) for case in cases]
        together = _failure(cases[0], error)
    apart = [verdict for case in cases for verdict in _together([case], options)]
    # A failure that only the joint export shows is a failure too.
    return [*apart, together] if all(verdict["status"] == "match" for verdict in apart) else apart


def _dynamic(case, options):
    """The example's sizes must run. Others may be turned away, since `Dim.AUTO` promises no range."""
    try:
        model = _export([case.sample], options, dynamic=True)
        verdicts = _run(model, [case])
    except Exception as error:
        return [_failure(case, error)]
    # Tensors of indices cannot be resized blindly.
    if all(tensor.is_floating_point() for tensor in case.sample.tensors):
        for other in _cases(map(case.sample.resized, _OTHER_SIZES), options.device):
            try:
                verdicts += _run(model, [other])
            except ingot.InputError:
                continue
            except Exception as error:
                verdicts.append(_failure(other, error))
    return verdicts


def _is_accepted(sample):
    try:
        _eager(sample)
    except Exception:
        return False
    return True


def _refusal(sample, options):
    """If the fault is in the values, the export gets harmless ones, so that the call must find it.

    Tracing misses some faults of dtypes and arguments. Those are left to validation, which runs the example eagerly.
    """
    case = Case(sample, [], exact=True)
    harmless = (sample.mapped(fill) for fill in (torch.zeros_like, torch.ones_like))
    example = next(filter(_is_accepted, harmless), sample)
    for stage, build in (("", routes.build), ("with validation", functools.partial(routes.packaged, validate=True))):
        try:
            _export([example], options, build=build)([sample.fresh()])
        except ingot.Error:
            return case.verdict("match", stage)
        except Exception as error:
            # The interpreter lacks a package's checks of its arguments.
            if stage or not options.interpret:
                return _failure(case, error)
    return case.verdict("wrong", "eager refuses this")


def is_healthy(device):
    try:
        return bool(torch.ones((), device=device))
    except RuntimeError:
        return False


@torch.no_grad()
@torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
def check(name, dtype, inputs, options):
    """A verdict for each sample that was run."""
    device, seed, dtype = options.device, options.seed, getattr(torch, dtype)
    torch.manual_seed(seed)
    if inputs == "errors":
        return [_refusal(sample, options) for sample in samples.faulty(name, device) if not _is_accepted(sample)]
    found = samples.every(name, device, dtype, _INTERPRETED if options.interpret else math.inf)
    if inputs == "dynamic":
        cases = _cases(samples.roomy(found, 1, seed), device)
        return [verdict for case in cases for verdict in _dynamic(case, options)]
    if inputs == "plain":
        found = samples.spread(found, options.samples, seed)
    else:
        chosen = samples.roomy(found, options.samples, seed)
        found = [varied for sample in chosen for varied in _VARIATIONS[inputs](sample)]
    return _together(list(_cases(found, device)), options)
