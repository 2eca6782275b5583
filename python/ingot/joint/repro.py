"""Writes a script that repeats a failed pass with no need of the model, its data or the other ranks."""

from __future__ import annotations

import ast
import base64
import contextlib
import dataclasses
import inspect
import linecache
import pathlib
import sys
import textwrap
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy
from triton import JITFunction

from ingot._compiler.lower import expansions
from ingot._custom.launch_op import TRITON_LAUNCH, launch_at
from ingot._torch import training
from ingot._torch.dispatch import expanded_by, schema_of
from ingot._torch.training import pytree
from ingot.joint import graphs
from ingot.joint.calling import Calling
from ingot.joint.labels import carried
from ingot.joint.partition import Partitioned, partition
from ingot.joint.passes import Pass, Passes

_SMALL_CONSTANT = 4096

_HEAD = '''import base64
import operator
import sys
from math import inf, nan

import torch
import torch.distributed
import triton
import triton.language as tl
from torch import device


def tensor(shape, strides, dtype, where):
    """Random numbers, or zeros where they may be indices."""
    count = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides))
    values = torch.randn(count) if dtype.is_floating_point else torch.zeros(count)
    return values.to(where, dtype).as_strided(shape, strides)


def instance(kind, fields):
    made = kind.__new__(kind)
    vars(made).update(fields)
    return made


def generator(where, state):
    return torch.Generator(where).set_state(torch.frombuffer(bytearray(base64.b85decode(state)), dtype=torch.uint8))
'''

_TAIL = """
if __name__ == "__main__":
    torch.manual_seed(0)
    if "--eager" in sys.argv:
        for function, inputs in GRAPHS.items():
            results = function(*[tensor(*form) for _, _, *form in inputs])
            print(function.__name__, [(list(result.shape), result.sum().item()) for result in results])
    else:
        from ingot.joint.repro import repeat

        repeat(GRAPHS, FAILED, CALLING)
"""


class _Code(str):
    __repr__ = str.__str__


def _form(value: torch.Tensor) -> str:
    return f"{list(value.shape)}, {list(value.stride())}, {value.dtype}, {str(value.device)!r}"


def _comment(node: fx.Node) -> str:
    """The node's labels, which `repeat` reads back."""
    labels = carried(node) | {"gradient_of": node.meta.get("gradient_of")}
    labels = {key: getattr(value, "name", value) for key, value in labels.items() if value}
    return f"  # {labels}" if labels else ""


class _Script:
    def __init__(self) -> None:
        self.definitions: dict[Any, str] = {}
        self.groups: dict[str, int] = {}

    def function(self, side: str, graph: fx.GraphModule) -> str:
        lines = [f"def {side}({', '.join(node.name for node in graphs.inputs_of(graph))}):"]
        for node in graphs.body_of(graph):
            value = self._attribute(side, graph, node) if node.op == "get_attr" else self._call(node)
            lines.append(f"    {node.name} = {value}" + _comment(node))
        return "\n".join([*lines, f"    return {self._text(tuple(graphs.outputs_of(graph)))}"])

    def _text(self, value: Any) -> str:
        def leaf(item: Any) -> Any:
            return _Code(self._target(item)) if isinstance(item, training.Operator) else item

        return repr(fx.node.map_aggregate(value, leaf))

    def _target(self, target: Any) -> str:
        if isinstance(target, training.Operator):
            if target.namespace not in ("aten", "prims", "_c10d_functional"):
                self.definitions.setdefault(target, _operator(target))
            return f"torch.ops.{target}"
        if isinstance(target, training.HigherOrder):
            return f"torch.ops.higher_order.{target.name()}"
        module = target.__module__.lstrip("_")
        self.definitions.setdefault(module, f"import {module}")
        return f"{module}.{target.__qualname__}"

    def _call(self, node: fx.Node) -> str:
        args, kwargs = list(node.args), dict(node.kwargs)
        if graphs.is_collective(node):
            name = training.named_arguments(node)["group_name"]
            self.groups[name] = training.group_size(name)
            args = [_Code(f"GROUPS[{name!r}]") if isinstance(a, str) and a == name else a for a in args]
        if args and args[0] is TRITON_LAUNCH:
            kwargs["index"] = _Code(self._launch(node))
        listed = [*map(self._text, args), *(f"{key}={self._text(value)}" for key, value in kwargs.items())]
        if node.op == "call_method":
            return f"{listed[0]}.{node.target}({', '.join(listed[1:])})"
        return f"{self._target(node.target)}({', '.join(listed)})"

    def _attribute(self, side: str, graph: fx.GraphModule, node: fx.Node) -> str:
        value, name = getattr(graph, str(node.target)), f"{side}_{node.name}".upper()
        if isinstance(value, fx.GraphModule):
            self.definitions[name] = self.function(name, value)
        elif isinstance(value, torch.Generator):
            # One generator may be several attributes, which must stay one stream.
            state = base64.b85encode(bytes(value.get_state().tolist())).decode()
            made = f"{name} = generator({str(value.device)!r}, {state!r})"
            return self.definitions.setdefault(training.identity_of(value), made).partition(" ")[0]
        elif value.numel() <= _SMALL_CONSTANT:
            where = f"dtype={value.dtype}, device={str(value.device)!r}"
            self.definitions[name] = f"{name} = torch.tensor({value.tolist()}, {where}).reshape({list(value.shape)})"
        else:
            self.definitions[name] = f"{name} = tensor({_form(value)})"
        return name

    def _launch(self, node: fx.Node) -> str:
        """The launch under its first config, with the kernel's source."""
        recorded, index = launch_at(node), node.kwargs["index"]
        assert recorded.first is not None
        kernel, given = recorded.first.kernel, len(recorded.args)
        chosen = dict(zip(kernel.arg_names[given:], recorded.first.args[given:]))
        options = {name: leaf.value for name, leaf in chosen.items() if hasattr(leaf, "value")}

        def code(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(code, value))
            if isinstance(value, dict):
                return {key: code(item) for key, item in value.items()}
            if isinstance(value, JITFunction):
                return _Code(self._kernel(value))
            if hasattr(value, "base"):
                return _Code(f"instance({self._target(type(value))}, {code(vars(value))})")
            return code(value.value) if type(value).__name__ == "constexpr" else value

        self.definitions["launches"] = "from ingot._custom.launch_op import BareLaunch, Slot, register"
        kwargs = code(recorded.first.options | options | recorded.kwargs)
        made = f"{self._kernel(kernel)}, {code(recorded.args)}, {kwargs}, [({{}}, {recorded.first.grid})], guarded=True"
        self.definitions[f"launch {index}"] = f"LAUNCH_{index} = register(BareLaunch({made}))"
        return f"LAUNCH_{index}"

    def _kernel(self, kernel: Any) -> str:
        if kernel not in self.definitions:
            self.definitions[kernel] = "@triton.jit\n" + textwrap.dedent(kernel.src).rstrip()
            for name in kernel.fn.__code__.co_names:
                value = kernel.fn.__globals__.get(name)
                if isinstance(value, JITFunction):
                    self.definitions.setdefault(("name", name), f"{name} = {self._kernel(value)}")
                elif inspect.ismodule(value) and name not in ("tl", "triton"):
                    self.definitions[("name", name)] = f"import {value.__name__} as {name}"
                elif type(value).__name__ == "constexpr":
                    self.definitions[("name", name)] = f"{name} = tl.constexpr({value.value!r})"
        return str(kernel.__name__)


def _operator(op: Any) -> str:
    """Imports what defines a custom op: whichever modules hold something with its name."""
    name = op.name().partition(".")[0]
    owners = {
        module.__name__
        for module in list(sys.modules.values())
        if inspect.ismodule(module) and not module.__name__.startswith(("torch.", "__"))
        for value in list(vars(module).values())
        if (inspect.isfunction(value) or isinstance(value, torch.library.CustomOpDef))
        and vars(value).get("_qualname", f"{vars(value).get('_namespace')}::{vars(value).get('_name')}") == name
    }
    if not owners:
        return f"# Define {schema_of(op)} here, or import the module that does."
    return f"import {min(owners, key=len)}  # defines {name}"


def _pass_source(function: Any) -> str:
    """A user's pass by import; or by its source, if it was in the main script or inside a function."""
    module, name = getattr(function, "__module__", "__main__"), getattr(function, "__qualname__", "<")
    if module != "__main__" and "<" not in name:
        return f"import {module}\n\nFAILED = {module}.{name}"
    if inspect.isfunction(function) and function.__name__.isidentifier():
        source = textwrap.dedent(inspect.getsource(function))
        return f"{source[source.index('def ') :]}\n\nFAILED = {function.__name__}"
    return f"FAILED = ...  # Put your pass here: {function!r}"


def _groups(sizes: dict[str, int]) -> str:
    return f"""from torch.testing._internal.distributed.fake_pg import FakeStore

# One process stands for all: its collectives return at once, with no data.
torch.distributed.init_process_group("fake", rank=0, world_size={dist.get_world_size()}, store=FakeStore())
GROUPS = {{name: torch.distributed.new_group(list(range(size))).group_name for name, size in {sizes}.items()}}"""


def write(
    path: pathlib.Path, sides: dict[str, fx.GraphModule], failed: Pass | None, calling: Calling, message: str
) -> None:
    """`failed` is None for partitioning."""
    script = _Script()
    functions = [script.function(side, graph) for side, graph in sides.items()]
    inputs = ""
    for side, graph in sides.items():
        metas = (node.meta for node in graphs.inputs_of(graph))
        listed = "".join(f"        ({m.get('name')!r}, {m.get('role')!r}, {_form(m['val'])}),\n" for m in metas)
        inputs += f"    {side}: [\n{listed}    ],\n"
    plain = dataclasses.replace(calling, structure=pytree.tree_structure([0] * len(calling.results)), constants={})
    parts = [
        "".join(f"# {line}\n" for line in message.splitlines())
        + f"#\n# Written with PyTorch {torch.__version__}. With --eager it only runs the graphs.\n{_HEAD}".rstrip(),
        *([_groups(script.groups)] if script.groups else []),
        *script.definitions.values(),
        *functions,
        f"GRAPHS = {{\n{inputs}}}\nCALLING = {plain.to_json()}",
        f"FAILED = {failed and failed.name!r}" if not failed or failed.is_builtin else _pass_source(failed.function),
    ]
    if path.exists() and path.stat().st_size and _TAIL.encode() not in path.read_bytes():
        raise FileExistsError("it is there already, and is not a repro script")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n\n\n".join(parts) + "\n\n" + _TAIL)


def _retraced(function: Callable[..., Any], inputs: list[tuple[Any, ...]]) -> fx.GraphModule:
    def label(node: fx.Node) -> None:
        frame = inspect.currentframe()
        while frame is not None and frame.f_code is not function.__code__:
            frame = frame.f_back
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno) if frame else ""
        with contextlib.suppress(ValueError, SyntaxError):
            node.meta |= ast.literal_eval(line.rpartition("  # ")[2].strip())
        if "recompute" in node.meta:
            node.meta["recompute"] = CheckpointPolicy[node.meta["recompute"]]

    def run(*tensors: torch.Tensor) -> Any:
        training.on_new_node(label)
        return function(*tensors)

    with (mode := training.fake_mode()):
        fakes = [torch.empty_strided(*form[:2], dtype=form[2], device=form[3]) for _, _, *form in inputs]
    with expanded_by(expansions.for_autograd()):
        graph = training.trace(run, fakes, mode)
    for node, (name, role, *_) in zip(graphs.inputs_of(graph), inputs):
        node.meta |= {"name": name, "role": role}
    return graph


def repeat(functions: dict[Callable[..., Any], list[tuple[Any, ...]]], failed: Any, data: dict[str, Any]) -> None:
    """What a script calls: makes graphs of its functions, and applies the pass to them."""
    sides = {function.__name__: _retraced(function, inputs) for function, inputs in functions.items()}
    calling, graph = Calling.from_json(data), next(iter(sides.values()))
    if failed is None:
        for fused in (False, True):
            partition(graph, calling, fused=fused)
    elif not (each := Passes.named(failed) if isinstance(failed, str) else Pass("", failed)).is_backend:
        each.checked(graph)
    elif "joint" in sides:
        each.function().prepare(graph)
    else:
        each.function().compile(Partitioned(graph, sides.get("backward"), calling))
    print("The failure did not come again.")
