"""Plants one fault at a time in a copy of the compiler, and counts the programs that the fuzzer needs to find it.

It takes the commands from a Ninja build of the compiler, and writes nothing there or in the sources.
"""

import argparse
import concurrent.futures
import contextlib
import importlib.util
import multiprocessing
import pathlib
import shlex
import subprocess
import sys
import tempfile

_ROOT = pathlib.Path(__file__).resolve().parents[2]
_UNVERIFIED = "passes/passes.cpp", "verify(program);", ""

# For each: files, a text that each has once, and what replaces it. The verifier goes too where it would object.
FAULTS = {
    "race-in-place": [("passes/assign_buffers.cpp", "body.reads_only_at(read, {store.address})", "true"), _UNVERIFIED],
    "overwrite-live-value": [("passes/assign_buffers.cpp", "last_use_[base] > time", "false"), _UNVERIFIED],
    "fuse-across-threads": [("passes/join.cpp", "!larger || holds_what_it_reads(program, *larger)", "true")],
    "fuse-overlapping-writes": [("passes/fuse.cpp", "!are_apart(node, program_[base])", "false")],
    "pad-ignores-step": [("passes/pad_boxes.cpp", ", -floor_mod(from_first, step)", "")],
    "split-scan-off-by-one": [("passes/shape_reductions.cpp", "previous.back() - 1", "previous.back()")],
    "no-rounding-before-comparison": [("passes/mark_exact.cpp", "is_comparison(node.op) || ", "")],
    "result-in-any-layout": [("passes/choose_layouts.cpp", "!free || !fills_holder(builder.program, value, order)",
                              "!free"), _UNVERIFIED],
    "folded-weight-transposed": [("passes/fold_weights.cpp", "ahead.view(moved[old], shape, at)",
                                  "ahead.reshape(moved[old], shape)")],
    "always-32-bits": [("codegen/addresses.cpp", "!parameters_.narrow_where ||", "true ||")],
    "division-truncates": [("codegen/addresses.cpp", "!is_non_negative(atom.left)", "false")],
    "quotient-off-by-one": [("ir/simplify.cpp", "x - guess * divisor, divisor)", "x - guess * divisor, divisor + 1)")],
    "adding-zero-dropped": [("ir/fold_arithmetic.cpp", " && is_integral(node.dtype))", ")")],
    "narrow-cast-dropped": [("ir/fold_arithmetic.cpp", "holds_all_of(first.dtype, node.dtype)", "true")],
    "check-has-no-lower-bound": [("ir/body.cpp", "both(compute(Op::le, {index(low), term}), ", "both(kAlways, ")],
}  # fmt: skip


def _commands(build):
    """The words of the command that compiles each source, and of the one that links them."""
    lines = subprocess.check_output(["ninja", "-t", "commands", "_ir"], cwd=build, text=True).splitlines()
    *others, link = map(shlex.split, lines)
    return {(build / words[-1]).resolve(): words for words in others}, [w for w in link if w not in (":", "&&")]


def _with(words, flag, value):
    at = words.index(flag) + 1
    return [*words[:at], str(value), *words[at + 1 :]]


def planted(edits, build, folder):
    """Gives the path of a module that has these edits."""
    compiles, link = _commands(build)
    for name, old, new in edits:
        source = _ROOT / "src/compiler" / name
        if (text := source.read_text()).count(old) != 1:
            sys.exit(f"{source}: expected {old!r} once, found it {text.count(old)} times")
        (copy := folder / source.name).write_text(text.replace(old, new))
        words, made = compiles[source], copy.with_suffix(".o")
        command = _with(_with(words[:-1], "-o", made), "-MF", copy.with_suffix(".d"))
        subprocess.run([*command, "-w", copy], cwd=build, check=True)
        link[link.index(words[words.index("-o") + 1])] = str(made)
    subprocess.run(_with(link, "-o", folder / "_ir.so"), cwd=build, check=True)
    return folder / "_ir.so"


def _first_failure(module, arguments):
    """How many programs ran; and the last one's seed and report, if it failed. Without a module, nothing is planted."""
    from fuzzer import run

    if module:
        spec = importlib.util.spec_from_file_location("ingot._compiler._ir", module)
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    count = 0
    with contextlib.closing(run.outcomes(run.options_from([*arguments, "--shrink", "0"]))) as outcomes:
        for count, (seed, status, detail) in enumerate(outcomes, 1):
            if status != "match":
                return count, seed, detail.splitlines()[0].removeprefix("# ")[:100]
    return count, None, ""


def _in_new_process(*args):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_first_failure, *args).result()


def _is_caught(name, module, arguments):
    count, seed, report = _in_new_process(module, arguments)
    if seed is None:
        print(f"{name}: MISSED by {count} programs")
    elif _in_new_process(None, [*arguments, "--seed", str(seed), "--count", "1"])[1] is not None:
        print(f"{name}: NOT SHOWN, since seed {seed} fails without it too")
    else:
        print(f"{name}: caught after {count} programs, by seed {seed} ({report})")
        return True
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to run.py.")
    parser.add_argument("--build", type=pathlib.Path, default=_ROOT / "build")
    parser.add_argument("--only", nargs="+", choices=FAULTS, default=list(FAULTS), metavar="FAULT")
    options, others = parser.parse_known_args()
    sys.path[:1] = map(str, [_ROOT / "tests", _ROOT / "tests/python"])
    missed = 0
    for name in options.only:
        with tempfile.TemporaryDirectory() as folder:
            module = planted(FAULTS[name], options.build.resolve(), pathlib.Path(folder))
            missed += not _is_caught(name, module, others)
    sys.exit(missed > 0)


if __name__ == "__main__":
    main()
