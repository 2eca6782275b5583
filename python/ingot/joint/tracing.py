"""One run of a model and its backward on fake tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.distributed.tensor import DTensor, Replicate

from ingot._base.source import outside_model
from ingot._compiler.lower import expansions
from ingot._compiler.triton import fake_device, targets
from ingot._compiler.triton.intercept import intercept
from ingot._guards.guard import Guard
from ingot._guards.reads import Walk
from ingot._guards.watch import Watch
from ingot._torch import training
from ingot._torch.dispatch import expanded_by
from ingot._torch.seeding import seedings
from ingot._torch.sparing import sparing_real_tensors
from ingot._torch.training import pytree, value_of
from ingot.errors import ExportError
from ingot.joint import context, effects
from ingot.joint.call import CONSTANTS, Call
from ingot.joint.calling import Calling, TensorMeta, encode_placement
from ingot.joint.context import Context
from ingot.joint.labels import Labels
from ingot.joint.launches import LaunchTracer
from ingot.joint.routes import Routes

_HOOKS = [name for name in vars(torch.nn.modules.module) if name.startswith("_global_") and "ward_" in name]


def _leaf(given: torch.Tensor, fake: torch.Tensor) -> torch.Tensor:
    tensor = training.to_functional(fake)
    if isinstance(given, DTensor):
        tensor = training.distributed(tensor, training.spec_of(given))
    vars(tensor).update({name: value for name, value in vars(given).items() if name not in vars(tensor)})
    training.mark_as_parameter(tensor, isinstance(given, torch.nn.Parameter))
    return tensor.requires_grad_(given.requires_grad)


def _outside(tensor: torch.Tensor) -> dict[str, Any]:
    """All about an input that is not its values."""
    own = {name: id(value) for name, value in vars(tensor).items() if name[0] != "_" and name != "elem"}
    return own | {"shape": tensor.shape, "dtype": tensor.dtype, "requires_grad": tensor.requires_grad}


def _plainly_placed(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, DTensor) or all(map(encode_placement, tensor.placements)):
        return tensor
    return tensor.redistribute(placements=[p if encode_placement(p) else Replicate() for p in tensor.placements])


class Trace:
    """`known` is what an earlier trace of the call has found out about the tensors that it reads from Python."""

    def __init__(self, call: Call, known: Context) -> None:
        self.call = call = known.extend(call)
        self.known = known
        self.watch: Watch | None = None
        self.recorded: effects.Recorded | None = None
        self.labels = Labels(call.state.paths)
        self.generators = [given.clone_state() for given in call.generators]
        self.tangents: list[fx.Node] = []
        self.meshes: list[Any] = []
        self.reseeded: list[str] = []
        # The inputs' own values after forward.
        self._own: list[torch.Tensor] = []
        self.calling = Calling(call.signature(), call.names(), len(call.state_names()), None, {}, [], {}, {}, [], [])

    def run(self, *fakes: torch.Tensor) -> list[torch.Tensor]:
        calling = self.calling
        with training.functional(), self.labels.applied(), seedings() as self.reseeded:
            inputs = [_leaf(given, fake) for given, fake in zip(self.call.tensors, fakes)]
            with self._swapped(inputs), (watch := self._watch()).running():
                results = self._forward(inputs, watch)
                outputs, self._own = list(map(value_of, results)), list(map(value_of, inputs))
                calling.updated = [index for index, fake in enumerate(fakes) if self._own[index] is not fake]
                outputs += [self._own[index] for index in calling.updated]
                self.labels.backward = watch.late = True
                between = watch.reach.snapshot()
                with training.without_autocast():
                    outputs += self._backward(inputs, results)
                for change in watch.changes(between):
                    raise ExportError(
                        f"backward changes {change.path!r} in Python, which a compiled step cannot repeat; "
                        "write into a tensor that exists beforehand"
                    )
            # What a backward kernel leaves in an argument is scratch; what it leaves in a buffer is state.
            after = list(map(value_of, inputs[: calling.state]))
            calling.updated_later = [index for index, value in enumerate(after) if value is not self._own[index]]
            if len(calling.tangents) > 1:
                calling.writers = [self._routes.writers(index) for index in calling.updated_later]
            return [*outputs, *(after[index] for index in calling.updated_later)]

    @contextlib.contextmanager
    def _swapped(self, inputs: list[torch.Tensor]) -> Iterator[None]:
        """Puts the traced tensors in the model, and afterwards leaves none there."""
        slots, tied, known = self.call.state.slots, self.call.tied, self.known
        found = {
            read: inputs[index] for read, index in zip(known.tensors.values(), tied[len(slots) :]) if index is not None
        }
        with contextlib.ExitStack() as undo:
            for (_, table, key), index in zip(slots, tied):
                if index is not None:
                    undo.callback(table.__setitem__, key, table[key])
                    table[key] = inputs[index]
            if found:
                undo.enter_context(context.replaced(known.guards[0], found))
            yield

    def _watch(self) -> Watch:
        hooks = [(name, vars(torch.nn.modules.module)[name]) for name in _HOOKS]
        self.watch = Watch([*self.call.state.modules.items(), *hooks])
        return self.watch

    def context(self) -> tuple[Context, Walk]:
        """What the trace has read so far, once the model is as it was."""
        assert self.watch is not None
        state, changed = self.call.state, self.recorded.changed if self.recorded else set()
        roots = [*(("submodule", path) for path in state.modules), *(("hooks", name) for name in _HOOKS)]
        walk = Walk(self.watch, state.modules, changed).run(roots)
        guard = Guard(walk.reads, state.modules, walk.values, self.watch.pinned)
        return Context([guard], context.found_tensors(guard, state)), walk

    def _forward(self, inputs: list[torch.Tensor], watch: Watch) -> list[torch.Tensor]:
        before = [_outside(tensor) for tensor in inputs]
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
        for name, tensor, was in zip(self.calling.names, inputs, before):
            if (now := _outside(tensor)) != was:
                changed = next(what for what in now | was if now.get(what) != was.get(what))
                raise ExportError(f"forward changes {name}.{changed}, which a compiled step cannot do")
        returned = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        self.recorded = effects.Recorded(watch.changes(), watch.reach.start, inputs, returned)
        results = list(map(_plainly_placed, self.recorded.tensors))
        self.calling.results, self.calling.stored = list(map(self._meta, results)), len(results) - len(returned)
        return results

    def _backward(self, inputs: list[torch.Tensor], results: list[torch.Tensor]) -> list[torch.Tensor]:
        wanted = [index for index, tensor in enumerate(inputs) if tensor.requires_grad]
        roots = {index: result for index, result in enumerate(results) if result.requires_grad}
        if not wanted or not roots or not torch.is_grad_enabled():
            return []
        tangents = [self._tangent(result) for result in roots.values()]
        self.calling.tangents = {index: self._meta(tangent) for index, tangent in zip(roots, tangents)}
        if len(roots) > 1:
            self._mask(roots, inputs[: self.calling.state])
        found = torch.autograd.grad(list(roots.values()), [inputs[i] for i in wanted], tangents, allow_unused=True)
        gradients = {index: _plainly_placed(g) for index, g in zip(wanted, found) if g is not None}
        self.calling.gradients = {index: self._meta(gradient) for index, gradient in gradients.items()}
        if len(roots) > 1:
            self.calling.sources = self._routes.sources([inputs[index] for index in gradients])
        # Autograd adopts each gradient as a `.grad`, so no two may share memory, nor any with an input.
        taken = {training.memory_of(training.local(tensor)) for tensor in (*inputs, *tangents, *results)}
        outputs = []
        for gradient in map(training.local, gradients.values()):
            outputs.append(value_of(gradient.clone() if training.memory_of(gradient) in taken else gradient))
            taken.add(training.memory_of(gradient))
        return outputs

    def _mask(self, roots: dict[int, torch.Tensor], state: list[torch.Tensor]) -> None:
        self._routes = routes = Routes(roots)
        self.calling.gates, self.calling.upstream = list(map(sorted, routes.gates)), routes.upstream()
        first = training.local(next(iter(roots.values())))
        is_open = self._tangent(first.new_empty(len(routes.gates), dtype=torch.bool)) if routes.gates else None
        routes.mask(is_open, lambda: [None if tensor.requires_grad else value_of(tensor) for tensor in state])

    def _tangent(self, result: torch.Tensor) -> torch.Tensor:
        """A new tensor, whose node becomes an input of the graph. So one run finds the results and differentiates."""
        tangent = torch.empty_like(training.local(result))
        assert self.labels.newest is not None
        self.tangents.append(self.labels.newest)
        if not isinstance(result, DTensor):
            return tangent
        placements = [Replicate() if placement.is_partial() else placement for placement in result.placements]
        strides = torch.empty_strided(result.shape, result.stride(), device="meta")
        spec = training.make_spec(
            result.device_mesh, placements, result.shape, torch.empty_like(strides).stride(), result.dtype
        )
        return training.distributed(tangent, spec)

    def _meta(self, tensor: torch.Tensor) -> TensorMeta:
        if isinstance(tensor, DTensor) and tensor.device_mesh not in self.meshes:
            self.meshes.append(tensor.device_mesh)
        return TensorMeta.of(tensor)


def graph_of(trace: Trace) -> fx.GraphModule:
    mode = training.fake_mode()
    parts = [training.local(tensor) for tensor in trace.call.tensors]
    with mode:
        fakes = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device) for t in parts]
    answers = contextlib.nullcontext() if torch.cuda.is_available() else fake_device.answers(targets.CPU)
    with (
        answers,
        expanded_by(expansions.for_autograd()),
        intercept(LaunchTracer()),
        training.without_dynamo(),
        sparing_real_tensors(mode),
        outside_model(),
    ):
        return training.trace(trace.run, fakes, mode)
