"""Runs a model and its backward once on fake tensors, and gives the joint graph over this rank's local tensors."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.distributed.tensor import DTensor, Replicate

from ingot._patches import in_this_thread
from ingot.capture.fakes import sparing_real_tensors
from ingot.errors import Error, ExportError
from ingot.joint import graphs, internals
from ingot.joint.call import CONSTANTS, Call
from ingot.joint.calling import Calling, Form, encode_placement
from ingot.joint.internals import pytree, value_of
from ingot.joint.labels import Labels
from ingot.joint.launches import Launches
from ingot.joint.routes import Routes
from ingot.launch import pretend, targets
from ingot.launch.intercept import intercept
from ingot.source import failing_line, outside_model, user_line

_HIDDEN_WRITE = (
    "the model writes to a tensor that is neither an argument nor an attribute of one of its modules; make it a "
    "buffer. If it belongs to a module that a function refers to, compile a module that holds that one"
)


@dataclasses.dataclass
class Captured:
    """The graph takes the inputs, then the tangents. It gives forward's outputs, then backward's."""

    graph: fx.GraphModule
    calling: Calling
    generators: list[torch.Generator]
    meshes: list[Any]


def _leaf(given: torch.Tensor, fake: torch.Tensor) -> torch.Tensor:
    tensor = internals.to_functional(fake)
    if isinstance(given, DTensor):
        tensor = internals.distributed(tensor, internals.spec_of(given))
    return tensor.requires_grad_(given.requires_grad)


def _plainly_placed(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, DTensor) or all(map(encode_placement, tensor.placements)):
        return tensor
    return tensor.redistribute(placements=[p if encode_placement(p) else Replicate() for p in tensor.placements])


class _Trace:
    def __init__(self, call: Call) -> None:
        self.call = call
        self.labels = Labels(call.state.paths)
        self.generators = [given.clone_state() for given in call.generators]
        self.tangents: list[fx.Node] = []
        self.meshes: list[Any] = []
        self.reseeded = ""
        # The inputs' own values after forward.
        self._own: list[torch.Tensor] = []
        self.calling = Calling(call.signature(), call.names(), len(call.state_names()), None, {}, [], {}, {}, [], [])

    def run(self, *fakes: torch.Tensor) -> list[torch.Tensor]:
        calling = self.calling
        with internals.functional(), self.labels.applied(), self._watching_seeds():
            inputs = [_leaf(given, fake) for given, fake in zip(self.call.tensors, fakes)]
            with self._swapped(inputs):
                results = self._forward(inputs)
                outputs, between = list(map(value_of, results)), self._current(inputs)
                calling.updated = [index for index, fake in enumerate(fakes) if between[index] is not fake]
                outputs += [between[index] for index in calling.updated]
                self.labels.backward = True
                with internals.without_autocast():
                    outputs += self._backward(inputs, results)
            # What a backward kernel leaves in an argument is scratch; what it leaves in a buffer is state.
            after = list(map(value_of, inputs[: calling.state]))
            calling.updated_later = [index for index, value in enumerate(after) if value is not self._own[index]]
            if len(calling.tangents) > 1:
                calling.writers = [self._routes.writers(index) for index in calling.updated_later]
            return [*outputs, *(after[index] for index in calling.updated_later)]

    @contextlib.contextmanager
    def _watching_seeds(self) -> Iterator[None]:
        def note(*args: Any, **kwargs: Any) -> None:
            self.reseeded = self.reseeded or user_line() or "a library"

        replaced: dict[str, Any] = dict.fromkeys(("manual_seed", "set_rng_state"), note)
        with in_this_thread(torch, **replaced), in_this_thread(torch.cuda, **replaced):
            yield

    @contextlib.contextmanager
    def _swapped(self, inputs: list[torch.Tensor]) -> Iterator[None]:
        """Puts the traced tensors in the model, and afterwards leaves none there."""
        state = self.call.state
        tables = [table for module in state.paths for table in (vars(module), *internals.tables(module)[:2])]
        before = [dict(table) for table in tables]
        try:
            for (_, table, key), index in zip(state.slots, self.call.tied):
                if index is not None:
                    table[key] = inputs[index]
            yield
            self._warn_of_stashes()
        finally:
            for table, content in zip(tables, before):
                table.clear()
                table.update(content)

    def _warn_of_stashes(self) -> None:
        known = {name for (name, _, _), index in zip(self.call.state.slots, self.call.tied) if index is not None}
        for module, path in self.call.state.paths.items():
            for key, value in (vars(module) | internals.tables(module)[1]).items():
                if internals.is_traced(value) and (name := f"{path}.{key}".lstrip(".")) not in known:
                    message = f"forward assigns a tensor to {name}, and the compiled step will not; return it instead"
                    warnings.warn(message, stacklevel=1)

    def _forward(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        tensors, generators = iter(inputs[self.calling.state :]), iter(self.generators)
        leaves = [
            next(tensors)
            if isinstance(leaf, torch.Tensor)
            else next(generators)
            if leaf in self.call.generators
            else leaf
            for leaf in self.call.leaves
        ]
        args, kwargs = pytree.tree_unflatten(leaves, self.call.structure)
        leaves, self.calling.structure = pytree.tree_flatten(self.call.state.model(*args, **kwargs))
        self.calling.constants = {i: leaf for i, leaf in enumerate(leaves) if not isinstance(leaf, torch.Tensor)}
        if odd := [leaf for leaf in self.calling.constants.values() if not isinstance(leaf, CONSTANTS)]:
            raise ExportError(
                f"a compiled step returns tensors, numbers and containers of them, not a {type(odd[0]).__name__}; "
                "register a container with torch.utils._pytree"
            )
        results = [_plainly_placed(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor)]
        self.calling.results = [self._form(result) for result in results]
        return results

    def _current(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        """Each input's value after forward, which may have written to it or put another tensor in its place."""
        self._own = list(map(value_of, inputs))
        current: list[Any] = list(inputs)
        for (_, table, key), index in zip(self.call.state.slots, self.call.tied):
            if index is not None and table.get(key) is not inputs[index]:
                current[index] = table.get(key)
        for name, given, now in zip(self.calling.names, self.call.tensors, current):
            if not isinstance(now, torch.Tensor) or (now.shape, now.dtype) != (given.shape, given.dtype):
                raise ExportError(f"forward changes the shape or dtype of {name}, which a compiled step cannot do")
        return list(map(value_of, current))

    def _backward(self, inputs: list[torch.Tensor], results: list[torch.Tensor]) -> list[torch.Tensor]:
        wanted = [index for index, tensor in enumerate(inputs) if tensor.requires_grad]
        roots = {index: result for index, result in enumerate(results) if result.requires_grad}
        if not wanted or not roots or not torch.is_grad_enabled():
            return []
        tangents = [self._tangent(result) for result in roots.values()]
        self.calling.tangents = {index: self._form(tangent) for index, tangent in zip(roots, tangents)}
        if len(roots) > 1:
            self._mask(roots, inputs[: self.calling.state])
        found = torch.autograd.grad(list(roots.values()), [inputs[i] for i in wanted], tangents, allow_unused=True)
        gradients = {index: _plainly_placed(g) for index, g in zip(wanted, found) if g is not None}
        self.calling.gradients = {index: self._form(gradient) for index, gradient in gradients.items()}
        if len(roots) > 1:
            self.calling.sources = self._routes.sources([inputs[index] for index in gradients])
        # Autograd adopts each gradient as a `.grad`, so no two may share memory, nor any with an input.
        taken = {internals.memory_of(internals.local(tensor)) for tensor in (*inputs, *tangents, *results)}
        outputs = []
        for gradient in map(internals.local, gradients.values()):
            outputs.append(value_of(gradient.clone() if internals.memory_of(gradient) in taken else gradient))
            taken.add(internals.memory_of(gradient))
        return outputs

    def _mask(self, roots: dict[int, torch.Tensor], state: list[torch.Tensor]) -> None:
        self._routes = routes = Routes(roots)
        self.calling.gates, self.calling.upstream = list(map(sorted, routes.gates)), routes.upstream()
        first = internals.local(next(iter(roots.values())))
        is_open = self._tangent(first.new_empty(len(routes.gates), dtype=torch.bool)) if routes.gates else None
        routes.mask(is_open, lambda: [None if tensor.requires_grad else value_of(tensor) for tensor in state])

    def _tangent(self, result: torch.Tensor) -> torch.Tensor:
        """A new tensor, whose node becomes an input of the graph. So one run finds the results and differentiates."""
        tangent = torch.empty_like(internals.local(result))
        assert self.labels.newest is not None
        self.tangents.append(self.labels.newest)
        if not isinstance(result, DTensor):
            return tangent
        placements = [Replicate() if placement.is_partial() else placement for placement in result.placements]
        strides = torch.empty_strided(result.shape, result.stride(), device="meta")
        spec = internals.make_spec(
            result.device_mesh, placements, result.shape, torch.empty_like(strides).stride(), result.dtype
        )
        return internals.distributed(tangent, spec)

    def _form(self, tensor: torch.Tensor) -> Form:
        if isinstance(tensor, DTensor) and tensor.device_mesh not in self.meshes:
            self.meshes.append(tensor.device_mesh)
        return Form.of(tensor)


def _attempt(call: Call) -> tuple[_Trace, fx.GraphModule]:
    trace, mode = _Trace(call), internals.fake_mode()
    parts = [internals.local(tensor) for tensor in call.tensors]
    with mode:
        fakes = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device) for t in parts]
    answers = contextlib.nullcontext() if torch.cuda.is_available() else pretend.answers(targets.CPU)
    with (
        answers,
        intercept(Launches()),
        internals.without_dynamo(),
        sparing_real_tensors(mode),
        outside_model(),
    ):
        return trace, internals.trace(trace.run, fakes, mode)


def _traced(call: Call) -> tuple[_Trace, fx.GraphModule]:
    try:
        with contextlib.suppress(*internals.READS_DATA):
            return _attempt(call)
        # Libraries often look at values only for a short cut, and have another path for compilers.
        with internals.as_if_compiling():
            return _attempt(call)
    except Error:
        raise
    except internals.READS_DATA as error:
        raise ExportError(
            f"{failing_line(error)}: the model reads a tensor's values ({error.func}), so its step is no fixed graph; "
            "use torch.where or a mask, or move that line out of the compiled module"
        ) from error
    except Exception as error:
        if internals.WRITES_OUTSIDE in str(error):
            raise ExportError(f"{failing_line(error)}: {_HIDDEN_WRITE}") from error
        raise ExportError(f"{failing_line(error)}: tracing failed with {type(error).__name__}: {error}") from error


def _refuse_hidden_state(trace: _Trace, traced: fx.GraphModule) -> None:
    for node in graphs.body_of(traced):
        if internals.mutates(node):
            raise ExportError(f"{node.meta['line']}: {_HIDDEN_WRITE}")
        if node.op == "get_attr" and getattr(getattr(traced, str(node.target)), "requires_grad", False):
            raise ExportError(
                f"{node.meta['line']}: the model uses a tensor that requires a gradient, but that is neither one of "
                "its parameters nor an argument"
            )
        if trace.reseeded and graphs.draws(node):
            raise ExportError(
                f"{trace.reseeded}: the model sets the random state, which a compiled step cannot repeat; "
                "pass it a generator, or use torch.utils.checkpoint"
            )


def capture(call: Call) -> Captured:
    trace, traced = _traced(call)
    calling = trace.calling
    trace.labels.finish()
    inputs, outputs = graphs.inputs_of(traced), graphs.outputs_of(traced)
    for index, (node, name, tensor) in enumerate(zip(inputs, calling.names, call.tensors)):
        held = "parameter" if isinstance(tensor, torch.nn.Parameter) else "buffer"
        node.meta |= {"role": held if index < calling.state else "argument", "name": name}
    for index, node in zip([*calling.tangents, "_gates"], trace.tangents):
        node.meta |= {"role": "tangent", "name": f"tangent{index}"}
    for index, node in zip(calling.gradients, outputs[calling.forward_outputs :]):
        node.meta["gradient_of"] = calling.names[index]
    inputs += trace.tangents
    body = graphs.body_of(traced)
    _refuse_hidden_state(trace, traced)
    live = graphs.ancestors([*outputs, *filter(graphs.has_effect, body)], set(inputs).__contains__)
    body = [node for node in body if node in live]
    calling.absolute = bool(calling.updated) or any("as_strided" in str(node.target) for node in body)
    names = [name if name[0].isalpha() else f"p_{name}" for name in (node.meta["name"] for node in inputs)]
    return Captured(graphs.extract(traced, inputs, body, outputs, names), calling, trace.generators, trace.meshes)
