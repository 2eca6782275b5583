"""`lower_model`: compiles a module's marked kernels, and has it launch them through native ops."""

import dataclasses
import os
import pathlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

from torch import fx

from ingot import _needs_torch  # noqa: F401
from ingot._compiler.eager import reference
from ingot._compiler.eager.compare import Comparison
from ingot._compiler.pipeline import entries
from ingot._compiler.triton import targets
from ingot._compiler.triton.call import KernelCall
from ingot._compiler.triton.eager import EagerLauncher
from ingot._compiler.triton.targets import Target
from ingot.aot_tensor._annotations import Annotations
from ingot.aot_tensor._launcher import NativeLaunches
from ingot.aot_tensor._variants import Variants
from ingot.aot_tensor.compile.triton.adapter import TritonCompileConfig
from ingot.errors import ExportError

__all__ = ["LoweringArtifact", "LoweringOptions", "LoweringResult", "lower_model"]

# Both runs use the same code, so they differ only where atomics add in another order, at worst in 16 bits.
_TOLERANCE = 0.02


@dataclasses.dataclass(frozen=True)
class LoweringOptions:
    """`dsl_configs` holds one `TritonCompileConfig`. `validate` compares the lowered module with the original."""

    dsl_configs: Sequence[TritonCompileConfig] = (TritonCompileConfig(),)
    validate: bool = True


@dataclasses.dataclass(frozen=True)
class LoweringArtifact:
    """A file to look at, of the kind "kernel_binary" or "operator_schema". `path` is relative to `work_dir`."""

    dsl_name: str
    kind: str
    path: pathlib.Path


@dataclasses.dataclass
class LoweringResult:
    """`gpu_target` is "cpu", or a name such as "cuda:sm90"."""

    module: fx.GraphModule
    work_dir: pathlib.Path
    artifacts: tuple[LoweringArtifact, ...]
    gpu_target: str
    op_namespace: str
    _examples: list[tuple[Any, ...]] = dataclasses.field(repr=False, compare=False)
    _targets: list[str] = dataclasses.field(repr=False, compare=False)


class _Collector(EagerLauncher):
    """Runs the examples and tunes on them, and compiles each marked kernel that they launch."""

    def __init__(self, like: EagerLauncher, variants: Variants) -> None:
        super().__init__(like.target, str(like.device), tune=True)
        self._variants = variants

    def launch(self, call: KernelCall) -> None:
        for hook in call.kernel.pre_run_hooks[:1]:
            if isinstance(annotations := getattr(hook, "__self__", None), Annotations):
                self._variants.form(call, annotations.hints, extend=True)
        super().launch(call)


def _config(options: LoweringOptions) -> TritonCompileConfig:
    configs = options.dsl_configs
    if not isinstance(configs, Sequence) or len(configs) != 1 or not isinstance(configs[0], TritonCompileConfig):
        raise ValueError(f"lower_model: expected dsl_configs to hold exactly one TritonCompileConfig, got {configs!r}")
    name = configs[0].op_namespace
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
        raise ValueError(f"lower_model: expected op_namespace to be an identifier, got {name!r}")
    return configs[0]


def _target(given: Any) -> Target:
    if isinstance(given, str):
        return targets.find(given)
    if not hasattr(given, "backend"):
        raise ValueError(f"lower_model: expected gpu_target to be a GPUTarget or a target's name, got {given!r}")
    return targets.find(f"sm_{given.arch}" if given.backend == "cuda" else str(given.arch))


def _title(target: Target) -> str:
    if target.name.startswith("sm_"):
        return f"cuda:sm{target.arch}"
    return target.name if target.is_cpu else f"hip:{target.name}"


def _artifacts(variants: Variants, folder: pathlib.Path) -> Iterator[LoweringArtifact]:
    suffix = {"cpu": "tile", "cuda": "cubin", "hip": "hsaco"}[_title(variants.target).partition(":")[0]]
    schemas = dict.fromkeys(f"{variants.namespace}::{family.op.schema}\n" for family in variants.families.values())
    files = [("operator_schema", "schemas.txt", "".join(schemas).encode())]
    for index, binary in enumerate(variants.binaries.values()):
        files.append(("kernel_binary", f"{binary.fields['name']}.{index}.{suffix}", binary.code))
    folder.mkdir(parents=True, exist_ok=True)
    for kind, name, content in files:
        (folder / name).write_bytes(content)
        yield LoweringArtifact("triton", kind, pathlib.Path(name))


def _compare(index: int, got: reference.Outcome, expected: reference.Outcome) -> None:
    pairs = [
        *((f"output {i}", *pair) for i, pair in enumerate(zip(got.results, expected.results, strict=True))),
        *((f"input {i}", *pair) for i, pair in enumerate(zip(got.inputs, expected.inputs, strict=True))),
        *((name, got.state[name], expected.state[name]) for name in got.state.keys() & expected.state.keys()),
    ]
    for name, ours, theirs in pairs:
        if theirs is not None and (problem := Comparison(ours, theirs, _TOLERANCE).problem):
            raise ExportError(f"lower_model: on example {index}, {name} differs from the original's: {problem}")


def lower_model(
    graph_module: fx.GraphModule,
    example_inputs: Sequence[Sequence[Any]],
    *,
    work_dir: str | os.PathLike[str],
    options: LoweringOptions | None = None,
) -> LoweringResult:
    """Tunes and compiles the `triton_aot` kernels that the examples launch. The module and the examples are unchanged.

    Args:
        graph_module: From `torch.fx.symbolic_trace`, with each function that launches a kernel under `torch.fx.wrap`.
        example_inputs: A list with a tuple of arguments for each example.
        work_dir: An empty or a new folder.
        options: By default, for the examples' device and with validation.
    """
    options = options or LoweringOptions()
    config, folder = _config(options), pathlib.Path(work_dir).resolve()
    if not isinstance(graph_module, fx.GraphModule):
        raise TypeError(f"lower_model: expected a torch.fx.GraphModule, got a {type(graph_module).__name__}")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"lower_model: work_dir must be empty or new, but {folder} is not")
    examples = example_tuples("lower_model: example_inputs", example_inputs)
    (entry,) = entries.collect(graph_module, examples, None, (), tune=True)
    here = entry.subject.launcher
    variants = Variants(config.op_namespace, here.target if config.gpu_target is None else _target(config.gpu_target))
    subject = dataclasses.replace(entry.subject, launcher=_Collector(here, variants))
    expected = [reference.run(subject, example) for example in entry.arguments.examples]
    if not variants.families:
        raise ExportError("lower_model: expected the examples to launch a kernel marked with triton_aot, but none did")

    launches = NativeLaunches(variants, subject.launcher.winners)
    module = launches.module(graph_module)
    if options.validate:
        launches.validating = True
        for index, example in enumerate(entry.arguments.examples):
            _compare(index, reference.run(dataclasses.replace(subject, function=module), example), expected[index])
        launches.validating = False
    names = list(dict.fromkeys([variants.target.name, here.target.name]))
    artifacts = tuple(_artifacts(variants, folder))
    return LoweringResult(module, folder, artifacts, _title(variants.target), config.op_namespace, examples, names)


def example_tuples(what: str, given: Any) -> list[tuple[Any, ...]]:
    if not isinstance(given, list | tuple) or not all(isinstance(example, list | tuple) for example in given):
        raise TypeError(f"{what} must be a list with a tuple of arguments for each example, such as [(x, y)]")
    return [tuple(example) for example in given]
