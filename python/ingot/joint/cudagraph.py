"""The `cudagraph` pass. Forward and backward each warm up once, are captured next, and then are replayed."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from ingot._torch import training
from ingot._torch.training import pytree
from ingot.joint import graphs
from ingot.joint.calling import Calling
from ingot.joint.partition import Partitioned
from ingot.joint.step import BoxedFunction, span

Tensors = Sequence[torch.Tensor]

# A parameter that moves more often than this is copied in, like an argument, instead of being captured again.
_MOVES = 2


class Cuda:
    """All that the pass asks of CUDA."""

    kind = "cuda"

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)

    def new_pool(self) -> Any:
        return torch.cuda.graph_pool_handle()

    def warm_up(self, run: Callable[[], Tensors]) -> Tensors:
        """On the stream of the capture, for which libraries then have their workspaces."""
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            outputs = run()
        current.wait_stream(self._stream)
        return outputs

    def capture(self, run: Callable[[], Tensors], pool: Any) -> tuple[Callable[[], None], Tensors]:
        """Runs nothing. Gives the replay, and the tensors that each replay writes."""
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog and a data loader's, go on calling CUDA meanwhile.
        capturing = torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local")
        with torch.cuda.device(self._device), capturing:
            outputs = run()
        return graph.replay, outputs


def _copies(tensors: Tensors) -> list[torch.Tensor]:
    copies = [torch.empty_like(tensor) for tensor in tensors]
    if copies:
        training.copy_all(copies, list(tensors))
    return copies


class _Graph:
    """One capture. It reads the `fixed` inputs where they lie, and the others from staging buffers of its own."""

    def __init__(self, cuda: Cuda, function: BoxedFunction, inputs: Tensors, fixed: Collection[int], pool: Any) -> None:
        self.pool = pool
        self._addresses = {index: inputs[index].data_ptr() for index in fixed}
        self._staged = {
            index: torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
            for index, tensor in enumerate(inputs)
            if index not in self._addresses
        }
        self._buffers = list(map(span, self._staged.values()))
        captured = [self._staged.get(index, tensor) for index, tensor in enumerate(inputs)]
        self._replay, self.outputs = cuda.capture(lambda: function(list(captured)), pool)

    def moved(self, inputs: Tensors) -> list[int]:
        return [index for index, address in self._addresses.items() if inputs[index].data_ptr() != address]

    def replay(self, inputs: Tensors) -> Tensors:
        if self._buffers:
            training.copy_all(self._buffers, [span(inputs[index]) for index in self._staged])
        self._replay()
        return self.outputs


class _Graphed:
    """What forward saves stays in its graph's memory, where backward's graph reads it."""

    def __init__(self, cuda: Cuda, calling: Calling, forward: BoxedFunction, backward: BoxedFunction | None) -> None:
        self._cuda, self._calling = cuda, calling
        self._functions: dict[str, Any] = {"forward": forward, "backward": backward}
        self._warm: set[str] = set()
        self._graphs: dict[str, _Graph] = {}
        self._moves: collections.Counter[int] = collections.Counter()
        self._saved_is_free: Callable[[], bool] = lambda: True

    def _stays(self, index: int) -> bool:
        return index < self._calling.state and self._moves[index] <= _MOVES

    def _warm_up(self, side: str, inputs: list[torch.Tensor]) -> Tensors:
        self._warm.add(side)
        return self._cuda.warm_up(lambda: self._functions[side](inputs))

    def forward(self, inputs: list[torch.Tensor]) -> Tensors:
        # Autograd keeps this with the saved tensors, so it lives just as long as a backward may come for them.
        token = torch.empty(1, device="cpu")
        if "forward" not in self._warm:
            return [*self._warm_up("forward", inputs), token]
        if not self._saved_is_free():
            return [*self._functions["forward"](inputs), token]
        if "forward" in self._graphs and (moved := self._graphs["forward"].moved(inputs)):
            self._moves.update(moved)
            self._graphs.clear()
        if "forward" not in self._graphs:
            fixed = list(filter(self._stays, range(len(inputs))))
            self._graphs["forward"] = _Graph(
                self._cuda, self._functions["forward"], inputs, fixed, self._cuda.new_pool()
            )
        outputs, count = self._graphs["forward"].replay(inputs), self._calling.forward_outputs
        self._saved_is_free = training.freed(token)
        return [*_copies(outputs[:count]), *outputs[count:], token]

    def backward(self, inputs: list[torch.Tensor]) -> Tensors:
        calling, forward = self._calling, self._graphs.get("forward")
        saved = range(len(calling.kept), len(inputs) - len(calling.tangents) - bool(calling.gates) - 1)
        del inputs[saved.stop]
        if "backward" not in self._warm:
            return self._warm_up("backward", inputs)
        held = forward.outputs[calling.forward_outputs :] if forward else ()
        if forward is None or any(inputs[i].data_ptr() != tensor.data_ptr() for i, tensor in zip(saved, held)):
            return self._functions["backward"](inputs)
        if "backward" not in self._graphs or self._graphs["backward"].moved(inputs):
            # Of a buffer that forward overwrites, backward gets a new copy each time.
            fixed = [i for i, index in enumerate(calling.kept) if self._stays(index) and index not in calling.updated]
            self._graphs["backward"] = _Graph(
                self._cuda, self._functions["backward"], inputs, [*fixed, *saved], forward.pool
            )
        return _copies(self._graphs["backward"].replay(inputs))


def _obstacle(partitioned: Partitioned) -> tuple[str | None, set[torch.device]]:
    nodes = [node for graph in (partitioned.forward, partitioned.backward) if graph for node in graph.graph.nodes]
    # Attention keeps its seeds on the host only while it is not being captured.
    seeds = {node.name for node in nodes if graphs.is_attention(graphs.producer(node))}
    nodes = [node for node in nodes if node.name not in seeds and node.op != "output"]
    values = [v for node in nodes for v in pytree.tree_leaves(node.meta.get("val")) if isinstance(v, torch.Tensor)]
    devices = {value.device for value in values}
    if len(devices) != 1 or next(iter(devices)).type != Cuda.kind:
        return f"its tensors are on {sorted(map(str, devices))}, not on one GPU", devices
    for node in nodes:
        if graphs.uses_generator(node):
            return "it draws from a generator of its own", devices
        if any(torch.Tag.cudagraph_unsafe in op.tags for op in graphs.operators_of(node)):
            return f"{node.name} cannot be captured", devices
    return None, devices


def graphed(
    partitioned: Partitioned, forward: BoxedFunction, backward: BoxedFunction | None
) -> tuple[BoxedFunction, BoxedFunction | None]:
    obstacle, devices = _obstacle(partitioned)
    if obstacle is not None:
        warnings.warn(f"cudagraph leaves this step uncaptured: {obstacle}", stacklevel=1)
        return forward, backward
    both = _Graphed(Cuda(devices.pop()), partitioned.calling, forward, backward)
    return both.forward, None if backward is None else both.backward
