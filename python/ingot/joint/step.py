"""Joins forward and backward to autograd. It takes a `Calling` and two callables, so a saved step traces nothing."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ingot._torch import training
from ingot._torch.training import local, pytree
from ingot.errors import InputError
from ingot.joint.call import Call
from ingot.joint.calling import Calling, TensorMeta
from ingot.joint.context import Context

# Takes its tensors as one list, which it may empty so as to free each after its last use.
BoxedFunction = Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]


def span(tensor: torch.Tensor) -> torch.Tensor:
    """The memory from the tensor's first element to its last, which can be copied even where elements repeat."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.as_strided((last + 1 if tensor.numel() else 0,), (1,))


def _from_start(tensor: torch.Tensor) -> torch.Tensor:
    return span(tensor).clone().as_strided(tensor.shape, tensor.stride()) if tensor.storage_offset() else tensor


def _wrapped(tensor: torch.Tensor, spec: Any) -> torch.Tensor:
    return tensor if spec is None else training.distributed(tensor, spec)


class Step:
    def __init__(
        self,
        calling: Calling,
        forward: BoxedFunction,
        backward: BoxedFunction | None,
        call: Call,
        context: Context,
        generators: Sequence[torch.Generator] = (),
        meshes: Sequence[Any] = (),
    ) -> None:
        """`generators` are those that the graphs draw from in place of the arguments'. `meshes` adds to the call's."""
        self.calling, self.forward, self.backward = calling, forward, backward
        self.context, self._generators = context, generators
        known = [*meshes, *call.meshes]
        self._results = [meta.spec(known) for meta in calling.results]
        self._tangents = [(index, meta, meta.spec(known)) for index, meta in calling.tangents.items()]
        self._gradients = [(index, meta.spec(known)) for index, meta in calling.gradients.items()]
        self._constant_results = [index for index in range(len(calling.results)) if index not in calling.tangents]
        self._overwritten = set(calling.updated) & set(calling.kept)
        self._devices = {tensor.device.type: tensor.device for tensor in call.tensors}
        # An input with no gradient stays out of autograd's graph, as it would in eager.
        self._linked = list(calling.gradients)
        self._gates: dict[frozenset[int], torch.Tensor] = {}

    def __call__(self, call: Call) -> Any:
        with training.without_autocast():
            leaves = list(_Function.apply(self, call, *[call.tensors[index] for index in self._linked]))
        for index in self.calling.upstream if self.backward else ():
            if (node := leaves[index].grad_fn) is not None:
                node.observers[index] = _Observers(index, leaves[index])
        if self.context.effects:
            self.context.repeat(call.tensors, leaves)
            del leaves[len(leaves) - self.calling.stored :]
        for position, value in self.calling.constants.items():
            leaves.insert(position, value)
        return pytree.tree_unflatten(leaves, self.calling.structure)

    def run_forward(self, context: Any, call: Call) -> tuple[torch.Tensor, ...]:
        calling = self.calling
        given = training.locals_of(call.tensors)
        inputs = list(map(_from_start, given)) if calling.absolute else given
        # Autograd watches the caller's own tensors for changes, which a DTensor does not pass on to its local one.
        kept = [call.tensors[index] if inputs[index] is given[index] else inputs[index] for index in calling.kept]
        if calling.updated:
            self._refuse_overlap(given)
            kept = [tensor.clone() if i in self._overwritten else tensor for i, tensor in zip(calling.kept, kept)]
        context.generators = call.generators
        with self._drawing(context.generators):
            outputs = self.forward(list(inputs))
        count = len(calling.results)
        # Forward may give one tensor twice, or an input, and autograd needs an object of its own for each result.
        results = tuple(_wrapped(tensor.detach(), spec) for tensor, spec in zip(outputs, self._results))
        if calling.updated:
            results = self._update(
                [given[i] for i in calling.updated], outputs[count : calling.forward_outputs], results
            )
        if self.backward is not None:
            context.step, context.targets = self, [given[index] for index in calling.updated_later]
            context.observers, context.linked = (
                {},
                [weakref.ref(call.tensors[i]) for i in self._linked if calling.sources],
            )
            context.late = [(guard, guard.late) for guard in self.context.guards if guard.late]
            context.set_materialize_grads(False)
            context.mark_non_differentiable(*[results[index] for index in self._constant_results])
            watched = [results[index] for index in calling.watched]
            context.save_for_backward(*watched, *kept, *outputs[calling.forward_outputs :])
        return results

    def run_backward(self, context: Any, arrived: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        assert self.backward is not None
        present = frozenset(index for index in self.calling.tangents if arrived[index] is not None)
        if not present:
            return [None] * len(self._gradients)
        for guard, checks in context.late:
            if not checks.hold() and (changed := guard.difference()):
                raise InputError(f"backward reads a value that has changed since forward, {changed}")
        for index, observers in context.observers.items():
            if not present.isdisjoint(self.calling.upstream[index]):
                observers.refuse()
        inputs = training.locals_of(context.saved_tensors[len(self.calling.watched) :])
        training.release_saved(context)
        inputs += [self._tangent(arrived[index], meta, spec) for index, meta, spec in self._tangents]
        if self.calling.gates:
            inputs.append(self._open_gates(present, inputs[-len(self._tangents)].device))
        with training.without_autocast(), self._drawing(context.generators):
            outputs = self.backward(inputs)
        if context.targets:
            self._update_later(context.targets, outputs[len(self._gradients) :], present)
        gradients: list[torch.Tensor | None] = [
            tensor if spec is None else _wrapped(tensor, spec) for tensor, (_, spec) in zip(outputs, self._gradients)
        ]
        for position, sources in enumerate(self.calling.sources if len(present) < len(self._tangents) else ()):
            if present.isdisjoint(sources):
                gradients[position] = None
                if (tensor := context.linked[position]()) is not None:
                    training.spare_hooks(tensor)
        return gradients

    def _open_gates(self, present: frozenset[int], device: torch.device) -> torch.Tensor:
        if present not in self._gates:
            flags = [not present.isdisjoint(gate) for gate in self.calling.gates]
            self._gates[present] = torch.tensor(flags, device=device)
        return self._gates[present]

    def _update_later(self, targets: list[torch.Tensor], values: Sequence[Any], present: frozenset[int]) -> None:
        made = [{not present.isdisjoint(each) for each in writers} for writers in self.calling.writers]
        if {True, False} in made:
            name = self.calling.names[self.calling.updated_later[made.index({True, False})]]
            raise InputError(f"backward writes to {name} for several results, and only some of them have a gradient")
        chosen = [index for index in range(len(targets)) if not made or True in made[index]]
        if chosen:
            training.copy_all([targets[index] for index in chosen], [values[index] for index in chosen])

    def _update(
        self, targets: list[torch.Tensor], values: Sequence[torch.Tensor], results: tuple[torch.Tensor, ...]
    ) -> tuple[torch.Tensor, ...]:
        """Writes new values to the inputs. A result or a value that is the old content of one is copied first."""
        written = set(map(training.memory_of, targets))

        def apart(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.clone() if training.memory_of(local(tensor)) in written else tensor

        results = tuple(map(apart, results))
        training.copy_all(targets, list(map(apart, values)))
        return results

    def _tangent(self, tensor: Any, meta: TensorMeta, spec: Any) -> torch.Tensor:
        """The result's gradient in the layout that backward was traced for."""
        if tensor is not None:
            if spec is not None and tensor.placements != spec.placements:
                tensor = tensor.redistribute(placements=spec.placements)
            tensor = local(tensor)
            if list(tensor.stride()) == meta.strides and not tensor.storage_offset():
                return tensor
        device = self._devices.get(meta.device, meta.device) if tensor is None else tensor.device
        made = torch.empty_strided(meta.shape, meta.strides, dtype=getattr(torch, meta.dtype), device=device)
        return made.zero_() if tensor is None else made.copy_(tensor)

    def _refuse_overlap(self, inputs: list[torch.Tensor]) -> None:
        """The trace took the inputs to be apart, so a write to one would not show in another."""
        memory = list(map(training.memory_of, inputs))
        if len(set(memory)) == len(memory):
            return
        for index in self.calling.updated:
            for other, tensor in enumerate(inputs):
                if other != index and memory[other] == memory[index] and _overlap(inputs[index], tensor):
                    names = self.calling.names
                    raise InputError(f"the model writes to {names[index]}, which shares memory with {names[other]}")

    def _drawing(self, given: list[torch.Generator]) -> contextlib.AbstractContextManager[None]:
        return _borrowed(self._generators, given) if self._generators else contextlib.nullcontext()


class _Observers:
    """What flows from one result back to another stays inside the step, where a hook on the latter would miss it."""

    def __init__(self, index: int, result: torch.Tensor) -> None:
        self._index, self._result = index, weakref.ref(result)
        # Autograd calls hooks before the step's backward, with None if nothing else has used the result.
        this = weakref.ref(self)
        result.register_hook(lambda gradient: own.refuse() if gradient is None and (own := this()) else None)
        self._hooks = training.hooks_of(result)

    def refuse(self) -> None:
        if len(self._hooks) > 1 or ((result := self._result()) is not None and result.retains_grad):
            raise InputError(
                f"result {self._index} of a compiled step has a hook or retains its gradient, but other results are "
                "computed from it inside the step; register the hook in forward, or compute those outside"
            )


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    a, b = span(a), span(b)
    return max(a.data_ptr(), b.data_ptr()) < min(a.data_ptr() + a.nbytes, b.data_ptr() + b.nbytes)


@contextlib.contextmanager
def _borrowed(ours: Sequence[torch.Generator], theirs: list[torch.Generator]) -> Iterator[None]:
    if len(set(map(id, theirs))) < len(theirs):
        raise InputError("a compiled step expected its generator arguments to differ, and got one twice")
    for mine, given in zip(ours, theirs):
        mine.set_state(given.get_state())
    yield
    for mine, given in zip(ours, theirs):
        given.set_state(mine.get_state())


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, step: Step, call: Call, *linked: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return step.run_forward(context, call)

    @staticmethod
    def backward(context: Any, *arrived: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise InputError("a compiled step has no second derivative: expected create_graph=False")
        return None, None, *context.step.run_backward(context, arrived)
