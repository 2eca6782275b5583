"""Adapter over PyTorch's dispatcher: one function as an op, and every way into it but the plain eager call."""

from __future__ import annotations

import contextlib
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ingot._base import switches
from ingot._base.source import failing_line, is_library
from ingot._compiler.capture.bodies import DEFINITIONS, ON_HOST, traced_through
from ingot._compiler.capture.weights import memory_of
from ingot._custom import checks, fake, gradient, objects
from ingot._custom.schema import Schema, Unregistrable
from ingot._custom.values import objects_in, tensors_in
from ingot._guards import watch
from ingot._torch import dynamo_ops, pytree, repairs
from ingot._torch.dispatch import (
    AutoDispatchBelowAutograd,
    DisableAutocast,
    add_tag,
    after_autograd_keyset,
    destroy,
    is_any_autocast_enabled,
    len_torch_dispatch_stack,
    schema_of,
)
from ingot._torch.loading import increment_version
from ingot.errors import ExportError, InputError

PLAIN_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})


def _tensors(flat: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(flat) if isinstance(leaf, torch.Tensor)]


def unaliased(result: Any, given: list[torch.Tensor]) -> Any:
    """The compiler takes every result for new memory, which it may overwrite."""
    taken = set(map(memory_of, given))

    def own(tensor: torch.Tensor) -> torch.Tensor:
        if (memory := memory_of(tensor)) in taken:
            return tensor.clone()
        taken.add(memory)
        return tensor

    if isinstance(result, torch.Tensor):
        return own(result)
    if type(result) is tuple and PLAIN_TENSORS.issuperset(map(type, result)):
        return tuple(map(own, result))
    return pytree.tree_map_only(torch.Tensor, own, result)


_direct: dict[int, bool] = {}


def _is_direct(keys: Any) -> bool:
    """Whether nothing lies between autograd and the device's kernel: no mode, subclass or transform."""
    if (bits := keys.raw_repr()) not in _direct:
        _direct[bits] = (keys & after_autograd_keyset).highestPriorityTypeId().name in ("CPU", "CUDA")
    return _direct[bits]


class Definition:
    """If `problem` is empty, the function is registered as `overload`. Arguments are lists, one for each parameter."""

    def __init__(
        self, name: str, body: Callable[..., Any], mutates: Sequence[str], host: Sequence[str], tags: Sequence[Any]
    ) -> None:
        self.name, self.body = name, body
        self.parameters = list(inspect.signature(body).parameters.values())
        names = [parameter.name for parameter in self.parameters]
        self.mutated, self.host = [names.index(n) for n in mutates], [names.index(n) for n in host]
        self.formula = gradient.Formula(name, tuple(p.name for p in self.parameters if p.kind is p.KEYWORD_ONLY))
        self._variadic = any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in self.parameters)
        self.fake: Callable[..., Any] | None = None
        self.problem = ""
        self._is_ours = is_library(str(body.__module__))
        self._checks = checks.Checks(name, self._undeclared)
        self.overload: Any = None
        self._library: torch.library.Library | None = None
        if earlier := DEFINITIONS.pop(name, None):
            earlier._withdraw("another function has since been given its name")
        try:
            if switches.use_torch_custom_ops_enabled():
                self._register(mutates, tags)
            else:
                self._withdraw(f"{switches.CUSTOM_OPS} turns registration off; unset it, or set it to 1")
        except Unregistrable as error:
            self._withdraw(str(error))
            warnings.warn(f"{self.problem}. It still runs eagerly.", stacklevel=3)

    def _register(self, mutates: Sequence[str], tags: Sequence[Any]) -> None:
        self.schema = Schema(self.body, mutates)
        namespace, _, name = self.name.partition("::")
        every = [torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides, *tags]
        every += [torch.Tag.cudagraph_unsafe] * bool(self.host)
        every += [torch.Tag.nondeterministic_seeded] * any("generator" in p.holds for p in self.schema.parameters)
        self._library = library = torch.library.Library(namespace, "FRAGMENT")
        try:
            for suffix, text in self.schema.texts.items():
                library.define(name + suffix + text, tags=every)
        except RuntimeError as error:
            raise Unregistrable(f"PyTorch refuses it: {str(error).splitlines()[0]}") from None
        packet = getattr(getattr(torch.ops, namespace), name)
        self.overload, self._with_objects = packet.default, getattr(packet, "objects", None)
        first = self._short_cut() if str(self.body.__module__).startswith("ingot.nn.") else self._autograd_kernel
        for suffix in self.schema.texts:
            library.impl(name + suffix, torch.compiler.disable(self._kernel), "CompositeExplicitAutograd")
            library.impl(name + suffix, first, "Autograd", with_keyset=True)
            torch.library.register_fake(self.name + suffix, self._fake_kernel, lib=library)
        repairs.never_merge(packet)
        if mutates:
            repairs.for_ops_that_write()
        DEFINITIONS[self.name] = self

    def _withdraw(self, reason: str) -> None:
        self.problem = f"op {self.name} cannot be compiled: {reason}"
        if self._library is not None:
            destroy(self._library)
        self._library = self.overload = None

    def dispatch(self, *arguments: Any) -> Any:
        """What Dynamo traces."""
        if self.problem:
            dynamo_ops.refuse(self.problem)
        flat = arguments if self.schema.is_native else self.schema.flatten(arguments)
        return self.schema.from_dispatcher(self._form(flat)(*flat))

    def _form(self, flat: Sequence[Any]) -> Any:
        return self.overload if len(flat) == self.schema.width else self._with_objects

    def call(self, *arguments: Any) -> Any:
        """An eager call that needs more than the bare function: a gradient, a mode, or a tensor subclass."""
        on_host = ON_HOST.get()
        if on_host is not None and not on_host(self.overload or self.name):
            with contextlib.ExitStack() as stack:
                for value in objects_in(list(arguments)):
                    stack.enter_context(objects.as_state(value, self.name))
                return self._trace(arguments)
        tensors = tensors_in(list(arguments))
        if on_host is not None and (self.problem or self.schema.refers_to_objects(self.schema.flatten(arguments))):
            raise ExportError(self.problem or f"host op {self.name} is given an object, which a package cannot hold")
        special = len_torch_dispatch_stack() or any(type(t) not in PLAIN_TENSORS for t in tensors)
        if special and (not self.problem or objects.are_fake(tensors)):
            return self.dispatch(*arguments)
        written = tensors_in([arguments[index] for index in self.mutated])
        needy = self._needing_gradients(tensors, written)
        torch.autograd.graph.increment_version(written)
        if needy:
            return gradient.record(self.formula, arguments, lambda: self._run(arguments), needy)
        with contextlib.ExitStack() as stack:
            # As under the dispatcher, so that a mode sees each change to an object's tensors.
            for value in objects_in(list(arguments)) if special else ():
                stack.enter_context(objects.holding(value, objects.tensors_of(value)))
            return self._run(arguments)

    def _needing_gradients(self, tensors: list[torch.Tensor], written: list[torch.Tensor]) -> list[torch.Tensor]:
        if not torch.is_grad_enabled():
            return []
        if any(tensor.requires_grad for tensor in written):
            raise InputError(f"op {self.name} writes a tensor that needs a gradient; call it under torch.no_grad()")
        return [tensor for tensor in tensors if tensor.requires_grad]

    def _apply(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        count = len(arguments) - len(self.formula.keywords)
        args, kwargs = list(arguments[:count]), dict(zip(self.formula.keywords, arguments[count:]))
        if self._variadic:
            named = {parameter.name: value for parameter, value in zip(self.parameters, arguments)}
            bound = inspect.BoundArguments(inspect.Signature(self.parameters), named)
            args, kwargs = list(bound.args), bound.kwargs
        with DisableAutocast():
            return function(*args, **kwargs)

    def _run(self, arguments: Sequence[Any]) -> Any:
        placed = list(arguments)
        for index in self.host:
            placed[index] = pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, arguments[index])
        result = self._apply(self.body, placed)
        for index in set(self.host) & set(self.mutated):
            for original, copy in zip(tensors_in(arguments[index]), tensors_in(placed[index])):
                if copy is not original:
                    original.copy_(copy)
        return result

    def _trace(self, arguments: Sequence[Any]) -> Any:
        try:
            with fake.no_extensions():
                return self._apply(self.body, arguments)
        except Exception as error:
            # A body that has no fake has been run on fake tensors before, as have all of ours: its error is real.
            if not isinstance(error, fake.Opaque) and (self.fake is None or self.name.startswith("ingot::")):
                raise
            raise fake.Opaque(
                f"{failing_line(error)}: the body of op {self.name} cannot be traced: {error}. To have the serving "
                "program run it, give it a register_fake and name it in host_ops"
            ) from error

    def traced_body(self, *args: Any, **kwargs: Any) -> Any:
        """The body, for Ingot's tracer, with the signature of the op."""
        flat = [*args, *(kwargs[argument.name] for argument in schema_of(self.overload).arguments[len(args) :])]
        if ON_HOST.get() is None:
            return self._kernel(*flat)
        if self.schema.refers_to_objects(flat):
            raise fake.Opaque(f"op {self.name} is given an object, whose state only Python can follow")
        return self.schema.to_dispatcher(self._trace(self.schema.assemble(flat, fake=False)[0]))

    def _kernel(self, *flat: Any) -> Any:
        arguments, assembly = self.schema.assemble(flat, fake=False)
        with assembly:
            result = self.schema.to_dispatcher(self._checks.run(self.overload, flat, lambda: self._run(arguments)))
        if assembly.renumbered and result is not None:
            self._checks.shapes(flat, result, self._fake_kernel, assembly.renumbered)
        return None if result is None else unaliased(result, tensors_in(list(flat)))

    def _undeclared(self, flat: Sequence[Any], written: set[int]) -> None:
        declared = set(map(memory_of, self.schema.written(flat)))
        for argument, value in zip(schema_of(self._form(flat)).arguments, flat):
            if set(map(memory_of, _tensors(value))) & (written - declared):
                raise ExportError(f"op {self.name} writes {argument.name!r}, so mutates must name it")

    def _fake_kernel(self, *flat: Any) -> Any:
        self._checks.due = not self._is_ours
        with traced_through(None), contextlib.nullcontext() if self._is_ours else watch.aside():
            arguments, assembly = self.schema.assemble(flat, fake=True)
            if self.fake is not None:
                result = self._apply(self.fake, arguments)
            else:
                result = self._derived(flat, arguments, runnable=not assembly.shares_objects)
        return unaliased(self.schema.to_dispatcher(result), _tensors(flat))

    def _derived(self, flat: Sequence[Any], arguments: list[Any], *, runnable: bool) -> Any:
        seen = fake.OpEffects()
        result = None
        try:
            if not runnable:
                raise fake.Opaque("it takes an object that cannot be copied")
            result = fake.derive(lambda: self._apply(self.body, arguments), seen, trusted=self._is_ours)
        except Exception as error:
            # With no result there is nothing to work out, and the real call will raise any real error.
            if self.schema.results:
                raise ExportError(
                    f"op {self.name} fails on fake tensors: {type(error).__name__}: {error}. If its body cannot be "
                    "traced, give the shapes of its results with register_fake"
                ) from error
        self._undeclared(flat, seen.written)
        if seen.random and torch.Tag.nondeterministic_seeded not in self.overload.tags:
            # Recomputation, as in a checkpoint, restores the generator only for ops with this tag.
            add_tag(self.overload, torch.Tag.nondeterministic_seeded)
        return result

    def _short_cut(self) -> Callable[..., Any]:
        """The autograd kernel of an op of the layers, whose results are always new and need no second look.

        Compiled code calls with gradients off. It then gets the body at once, with no second trip through the
        dispatcher, which would cost more than the body does.
        """
        body, mutated = torch.compiler.disable(self.body), self.mutated

        def kernel(keys: Any, *flat: Any) -> Any:
            if torch.is_grad_enabled() or is_any_autocast_enabled() or not _is_direct(keys):
                return self._autograd_kernel(keys, *flat)
            for index in mutated:
                increment_version((flat[index],))
            with AutoDispatchBelowAutograd():
                return body(*flat)

        return kernel

    def _autograd_kernel(self, keys: Any, *flat: Any) -> Any:
        def run() -> Any:
            with AutoDispatchBelowAutograd():
                return self._form(flat).redispatch(keys & after_autograd_keyset, *flat)

        tensors, written = tensors_in(flat), self.schema.written(flat)
        needy = self._needing_gradients(tensors, written)
        if written:
            torch.autograd.graph.increment_version(written)
        if not needy:
            return run()
        arguments, assembly = self.schema.assemble(flat, fake=self.schema.takes_objects and objects.are_fake(tensors))
        assembly.close()
        result = gradient.record(
            self.formula, arguments, lambda: self.schema.from_dispatcher(run()), needy, assembly.recalled
        )
        return self.schema.to_dispatcher(result)
