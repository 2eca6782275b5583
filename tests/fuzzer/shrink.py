"""Makes a failing case as small as it can be while it fails at the same stage."""

import re
import time
from dataclasses import replace

from fuzzer.case import defined_by, names_in
from fuzzer.compare import Failure, check
from fuzzer.referee import Undefined


def _tidied(case):
    """Without what uses a name that is gone, and the sources that nothing uses."""
    known, lines = {source.name for source in case.sources}, []
    for line in case.lines:
        if set(names_in(line)) - {defined_by(line)} <= known:
            lines.append(line)
            known.add(defined_by(line))
    outputs = [name for name in dict.fromkeys(case.outputs) if name in known]
    used = {*names_in(" ".join(lines)), *outputs}
    sources = [source for source in case.sources if source.name in used]
    ranges = {name: span for name, span in case.ranges.items() if any(name in source.shape for source in sources)}
    calls = [{name: call[name] for name in ranges} for call in case.calls]
    return replace(case, sources=sources, lines=lines, outputs=outputs, ranges=ranges, calls=calls)


def _without(items, index):
    return items[:index] + items[index + 1 :]


def _dropped_lines(case):
    for index, line in reversed(list(enumerate(case.lines))):
        rest, name = _without(case.lines, index), defined_by(line)
        yield replace(case, lines=rest)
        for operand in dict.fromkeys(names_in(line)[1:] if name else ()):
            outputs = [operand if output == name else output for output in case.outputs]
            yield replace(case, lines=[re.sub(rf"\b{name}\b", operand, text) for text in rest], outputs=outputs)


def _dropped_outputs(case):
    return (replace(case, outputs=_without(case.outputs, index)) for index in range(len(case.outputs)))


def _plainer(case):
    yield from (replace(case, calls=_without(case.calls, index)) for index in range(1, len(case.calls)))
    yield from (replace(case, wide=False), replace(case, config=0), replace(case, backwards=False))
    for index, source in enumerate(case.sources):
        for plain in (replace(source, values="small"), replace(source, transposed=False)):
            yield replace(case, sources=[*case.sources[:index], plain, *case.sources[index + 1 :]])


def _smaller(case):
    for name, (low, _) in case.ranges.items():
        yield replace(case, sources=_resized(case, name, case.calls[-1][name]))
        yield replace(case, calls=[call | {name: max(call[name] // 2, min(call[name], 8), low)} for call in case.calls])
    for size in {size for source in case.sources for size in source.shape if isinstance(size, int) and size > 2}:
        yield replace(case, sources=_resized(case, size, max(size // 2, 2)))


def _resized(case, old, new):
    return [replace(source, shape=tuple(new if n == old else n for n in source.shape)) for source in case.sources]


def _kind(failure):
    """An export can also fail because a step of shrinking has made the program wrong at some size."""
    return failure.stage, re.sub(r"[\d\W]+", " ", str(failure))[:60] if failure.stage == "export" else ""


def shrink(case, failure, device="cpu", target=None, *, seconds=120):
    """Gives the smaller case and its failure."""
    deadline, tried, known = time.monotonic() + seconds, {repr(case)}, None
    while known != case:
        known = case
        for step in (_dropped_outputs, _dropped_lines, _plainer, _smaller):
            candidates = list(map(_tidied, step(case)))
            while candidates and time.monotonic() < deadline:
                if repr(candidate := candidates.pop(0)) in tried or not candidate.inputs:
                    continue
                tried.add(repr(candidate))
                try:
                    check(candidate, *((device, target) if failure.stage in (device, "export") else ()))
                except Undefined:
                    continue
                except Failure as found:
                    if _kind(found) == _kind(failure):
                        case, failure, candidates = candidate, found, list(map(_tidied, step(candidate)))
    return case, failure


def report(case, failure, device="cpu", target=None):
    """A script that shows the failure, to be run with `tests` and `tests/python` on the path."""
    imports = "import torch\nfrom fuzzer.case import Case, Source\nfrom fuzzer.compare import check\n"
    comment = "".join(f"# {line}\n" for line in str(failure).splitlines())
    return f"{comment}{imports}\ncase = {case!r}\ncheck(case, {device!r}, {target!r})\n"
