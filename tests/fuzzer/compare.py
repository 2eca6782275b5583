"""Runs a case in eager, in the interpreter before and after the passes, and on devices."""

import contextlib
import copy
import dataclasses
import pathlib
import re
import tempfile
from unittest import mock

import exporting
import interpreting
import torch

import ingot
from fuzzer.referee import CLOSE, WIDER, Referee, Undefined, same
from ingot._compiler import _ir
from ingot._compiler.generate import calls as generated

# The interpreter is slow, so it gets only the calls with at most so many elements in an argument or a result.
_MOST_INTERPRETED = 3000
_REFUSALS = re.compile("out of (bounds|range)|ZeroDivision")


class Failure(Exception):
    """`stage` is "export", a pass, or a device."""

    def __init__(self, stage, detail):
        super().__init__(f"{stage}: {detail}")
        self.stage = stage


@dataclasses.dataclass
class _Call:
    """`tensors` has the outputs, the arguments afterwards and the state. It is None if eager refuses an index."""

    sizes: dict[str, int]
    tensors: dict[str, torch.Tensor] | None
    close: set[str] = dataclasses.field(default_factory=set)


def _named(case, outputs, arguments, state):
    found = {f"output {name}": x for name, x in zip(case.outputs, outputs, strict=True)}
    return found | {source.name: x for source, x in zip(case.inputs, arguments)} | dict(state)


def eager_calls(case):
    """The calls that have one right result. Raises `Undefined` unless the example is one of them."""
    model, calls, refused = case.model(eager=True), [], []
    for sizes in case.calls:
        before, arguments = copy.deepcopy(model), case.arguments(sizes)
        try:
            # On some processors, oneDNN's bf16 matmul of an odd depth turns an infinity into NaN.
            with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), Referee() as referee:
                outputs = model(*arguments)
            if WIDER in map(referee.distance, outputs):
                raise Undefined("an output may have been kept wider")
        except Exception as error:
            if not calls:
                raise Undefined(error) from error
            model = before
            refused += [_Call(sizes, None)] if _REFUSALS.search(str(error)) else []
            continue
        tensors = _named(case, outputs, arguments, model.state_dict())
        close = {name for name, x in tensors.items() if referee.distance(x) == CLOSE}
        calls.append(_Call(sizes, {name: x.clone() for name, x in tensors.items()}, close))
    return calls + refused[:1]


def _require_eager(case, sizes, refusal):
    """A range may be refused for a size at which eager fails too, unless that is only for a tensor's values."""
    if max(sizes.values()) < _MOST_INTERPRETED:
        try:
            case.model(eager=True)(*case.arguments(sizes))
        except Exception as error:
            if not _REFUSALS.search(str(error)) or f"{type(error).__name__}: {error}" in str(refusal):
                raise Undefined(f"eager fails at {sizes}") from error


def _difference(name, got, expected, close):
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return f"{name} is {got.dtype} {list(got.shape)}, and eager's {expected.dtype} {list(expected.shape)}"
    wrong = ~(torch.isclose(got, expected, 2e-5, 2e-5, equal_nan=True) if close else same(got, expected))
    if not wrong.any():
        return None
    at = tuple(wrong.nonzero()[0].tolist())
    return f"{name}{list(at)} is {got[at].item()}, and eager's {expected[at].item()}; {wrong.sum()} of {wrong.numel()}"


def _replay(stage, case, calls, model, state, device="cpu"):
    for call in calls:
        arguments = [x.to(device) for x in case.arguments(call.sizes)]
        try:
            outputs = model(*arguments)
            tensors = _named(case, outputs, arguments, state())
        except ingot.Error as error:
            if call.tensors is None and re.search("out of range|divided by zero|refused|variant", str(error)):
                return
            raise Failure(stage, f"at {call.sizes}: {error}") from error
        if call.tensors is None:
            raise Failure(stage, f"at {call.sizes}: it runs what eager refuses")
        for name, got in tensors.items():
            if found := _difference(name, got.cpu(), call.tensors[name], name in call.close):
                raise Failure(stage, f"at {call.sizes}: {found}")


def _interpret(case, calls, compilations):
    def is_small(call):
        return all(x.numel() <= _MOST_INTERPRETED for x in (call.tensors or {}).values())

    def replay(stage):
        model = interpreting.Interpreted(compilations)
        _replay(stage, case, calls, lambda *args: model(*args, after=stage), lambda: model.state)

    # The state after a call that is left out is unknown.
    stateful = any(
        not torch.equal(x, calls[0].tensors[name]) for name, x in case.model(eager=True).state_dict().items()
    )
    kept = [call for call in calls if is_small(call) and max(call.sizes.values(), default=0) <= _MOST_INTERPRETED]
    calls = [call for call, same_call in zip(calls, kept) if call is same_call] if stateful else kept
    first = compilations[0]
    passes = list(interpreting.stages(first.translations[first.trace.tape])[0])
    replay(passes[0])
    try:
        replay(passes[-1])
    except Failure:
        for stage in passes[1:]:
            replay(stage)


@contextlib.contextmanager
def _choices(case):
    configs, parse = _ir.Kernel.configs, generated.defined

    def chosen(kernel, *sizes):
        found = configs(kernel, *sizes)
        if case.config != "tiny":
            return [found[case.config % len(found)]]
        _, columns, *others = found[0]
        return [(1, 4 if kernel.kind == "tiled" or " in range(" in kernel.source else columns, *others)]

    def defined(source, name):
        turned = source.replace("= tl.program_id(0)\n", "= tl.num_programs(0) - 1 - tl.program_id(0)\n")
        return parse(turned if case.backwards else source, name)

    changes = {"configs": chosen} | ({"narrow_where": None} if case.wide else {})
    with mock.patch.multiple(_ir.Kernel, **changes), mock.patch.object(generated, "defined", defined):
        yield


def check(case, device="cpu", target=None):
    """Raises `Failure` at the first stage that differs from eager. Gives the number of calls that it compared.

    The case is also compiled for `target`, but not run there.
    """
    calls, devices = eager_calls(case), list(dict.fromkeys(["cpu", device]))
    with tempfile.TemporaryDirectory() as folder, _choices(case), interpreting.recorded() as compilations:
        path, targets = pathlib.Path(folder, "case.ingot"), [*map(exporting.target, devices), *filter(None, [target])]
        given = case.model(eager=False), tuple(case.arguments(case.calls[0])), path, case.dynamic_shapes(), targets
        try:
            ingot.export(*given, tune=False, validate=False)
        except Exception as error:
            if sizes := {name: int(size) for name, size in re.findall(r"\b([nm]) = (\d+)", str(error))}:
                _require_eager(case, case.calls[0] | sizes, error)
            raise Failure("export", f"{type(error).__name__}: {error}") from error
        _interpret(case, calls, compilations)
        for each in devices:
            # A failed check costs a process its GPU.
            runnable = [call for call in calls if call.tensors is not None or each == "cpu"]
            model = ingot.load(path, each)
            _replay(each, case, runnable, model, model.state_dict, each)
    return len(calls)
