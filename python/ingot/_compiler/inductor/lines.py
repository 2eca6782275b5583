"""Reads Inductor's wrapper lines into steps. A line that is not understood is an error, never skipped."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.codegen import wrapper
from torch._inductor.utils import LineContext
from torch._inductor.virtualized import V

from ingot._compiler.capture import tape
from ingot._compiler.inductor import generated, nodes
from ingot._compiler.inductor.driver import Extern, Origins, Zero
from ingot._compiler.inductor.generated import size
from ingot._compiler.plan import opaque, steps
from ingot._compiler.plan.steps import Buffer, Operand, Region

_BOOKKEEPING = (
    wrapper.CommentLine,
    wrapper.EnterDeviceContextManagerLine,
    wrapper.ExitDeviceContextManagerLine,
    wrapper.FreeIfNotReusedLine,
    wrapper.FreeLine,
    wrapper.NullLine,
    wrapper.ReinterpretLine,
    wrapper.SymbolicCallArgLine,
    LineContext,
)

# Turns an opaque record, with an operand for each of its tensors, into steps.
Expand = Callable[[Any, list[Operand]], list[steps.Step]]


def _source(origins: Any) -> str:
    """The last line of the model that contributed."""
    return next((line for node in sorted(origins, reverse=True) if (line := node.meta.get("stack_trace"))), "")


class Reader:
    def __init__(
        self, inputs: list[Operand], expand: Expand, unsupported: list[tuple[str, str]], counter: Buffer
    ) -> None:
        self.steps: list[steps.Step] = []
        self._inputs = inputs
        self._expand = expand
        self._counter = counter
        self._unsupported = unsupported
        self._places: dict[str, Operand] = {}
        self._kernels: dict[str, Any] = {}
        self._source = ""

    def __call__(self, code: Any) -> None:
        self._places.update(zip(V.graph.graph_input_names, self._inputs, strict=True))
        for line in code.lines:
            if isinstance(line, Origins):
                self._source = _source(line.nodes)
            elif isinstance(line, wrapper.KernelDefinitionLine):
                self._kernels[line.kernel_name] = generated.load(line.kernel_name, line.kernel_body)
            elif isinstance(line, wrapper.KernelCallLine):
                self._kernel(line)
            elif isinstance(line, wrapper.AllocateLine):
                self._allocate(line.node)
            elif isinstance(line, Zero):
                place = dataclasses.replace(self._places[line.name], access="w")
                self.steps.append(steps.Fill("zero", self._source, [place], place.buffer.bytes))
            elif isinstance(line, Extern):
                self._extern(line.node)
            elif not isinstance(line, _BOOKKEEPING) and not self._is_inert(line):
                self._unsupported.append((f"generated code `{line}`", self._source))

    @staticmethod
    def _is_inert(line: Any) -> bool:
        precomputed = tuple(f"{symbol} = " for symbol in V.graph.sizevars.inv_precomputed_replacements)
        return isinstance(line, str) and (not line.strip() or line.lstrip().startswith(("#", *precomputed)))

    def _allocate(self, node: Any) -> Operand:
        count = V.graph.get_allocation_storage_size(node) if isinstance(node, ir.Buffer) else node.count
        place = Operand(Buffer("temp", size(count * node.get_dtype().itemsize)))
        return self._places.setdefault(node.get_name(), place)

    def _place(self, node: Any) -> Operand:
        """Where the first element of a buffer or a view lies."""
        if isinstance(node, ir.MutableBox):
            return self._place(node.data)
        if isinstance(node, ir.ReinterpretView):
            base = self._place(node.data)
            return Operand(base.buffer, size(base.offset + node.layout.offset * node.get_dtype().itemsize))
        if node.get_name() in self._places:
            return self._places[node.get_name()]
        if isinstance(node.layout, ir.NonOwningLayout):
            return self._place(node.layout.view)
        if isinstance(node.layout, ir.MutationLayoutSHOULDREMOVE):
            return self._place(node.layout.target)
        if isinstance(node, ir.ConstantBuffer) or not self._unsupported:
            self._unsupported.append((f"a {type(node).__name__} made by Inductor", _source(node.get_origins())))
        return Operand(Buffer("temp", 0))

    def _operand(self, node: Any, access: str) -> Operand:
        layout = node.get_layout()
        region = Region(layout.dtype.itemsize, tuple(map(size, layout.size)), tuple(map(size, layout.stride)))
        return dataclasses.replace(self._place(node), access=access, region=region)

    def _kernel(self, line: Any) -> None:
        operands: list[Operand] = []

        def pointer(name: str, access: str) -> int:
            buffer: Any = None if name in self._places else V.graph.get_buffer(name)
            if buffer is not None and isinstance(buffer.layout, ir.NonOwningLayout):
                operands.append(self._operand(buffer, access))
            else:
                place = self._places[name] if buffer is None else self._place(buffer)
                operands.append(dataclasses.replace(place, access=access, region=None))
            return len(operands) - 1

        tuner = self._kernels[line.kernel_name]
        call = generated.call(tuner, line.call_args, pointer)
        rivals = generated.rivals(tuner, call)
        self.steps.append(steps.Launch(call.name, self._source, operands, [(True, call)], True, rivals=rivals))

    def _extern(self, node: Any) -> None:
        source = _source(node.get_origins())
        if isinstance(node, nodes.Opaque):
            self.steps += self._expand(node.meaning, self._step_operands(node))
        elif isinstance(node, nodes.Product):
            self._product(node, source)
        elif isinstance(node, ir.RandomSeeds):
            self._seeds(node, source)
        else:
            name = node.op_overload or node.python_kernel_name or type(node).__name__
            self._unsupported.append((str(name), node.fx_node.meta.get("stack_trace") or source))

    def _step_operands(self, node: nodes.Opaque) -> list[Operand]:
        if not isinstance(node.meaning, tape.Step):
            return [self._operand(tensor, "r") for tensor in node.inputs]
        access = node.meaning.access
        order = sorted(range(len(access)), key=lambda index: "w" in access[index])
        given = node.inputs[:-1] if tape.communicates(node.meaning) else node.inputs
        found = {index: self._operand(tensor, access[index]) for index, tensor in zip(order, given, strict=True)}
        return [found[index] for index in range(len(access))]

    def _product(self, node: nodes.Product, source: str) -> None:
        a, b, *c = (self._operand(tensor, "r") for tensor in node.inputs)
        out = self._operand(node, "w")
        assert out.region is not None
        operands = [_batched(x) for x in (a, b, out, *(_broadcast(x, out.region.sizes) for x in c))]
        dtype = node.get_dtype()
        tf32 = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
        self.steps.append(
            steps.Product("matmul", source, operands, dtype, node.alpha, node.beta, node.activation, tf32)
        )

    def _seeds(self, node: Any, source: str) -> None:
        count = size(math.prod(node.get_size()))
        self.steps.append(opaque.seeds(source, self._operand(node, "w"), count, self._counter))


def _broadcast(operand: Operand, sizes: tuple[Any, ...]) -> Operand:
    region = operand.region
    assert region is not None
    strides = [0 if size == 1 else stride for size, stride in zip(region.sizes, region.strides, strict=True)]
    return dataclasses.replace(
        operand, region=Region(region.item, sizes, (*[0] * (len(sizes) - len(strides)), *strides))
    )


def _batched(operand: Operand) -> Operand:
    region = operand.region
    assert region is not None
    return dataclasses.replace(operand, region=Region(region.item, (1, *region.sizes)[-3:], (0, *region.strides)[-3:]))
