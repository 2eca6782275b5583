"""CUDA graphs captured by hand: one for a fixed request, or one for each of a few sizes that requests are padded to."""

from __future__ import annotations

import bisect
import dataclasses
import itertools
import operator
from collections.abc import Callable, Sequence

import torch

Request = tuple[torch.Tensor, ...]
Size = tuple[int, ...]
Function = Callable[..., torch.Tensor]


class Graph:
    """`function` on these very tensors. Each replay overwrites the output. On the CPU it is called instead."""

    def __init__(self, function: Function, inputs: Request) -> None:
        # A graph holds only addresses, so these keep the weights and the inputs alive.
        self._function, self._inputs = function, inputs
        self._graph = torch.cuda.CUDAGraph() if inputs[0].is_cuda else None
        self._output = function(*inputs)
        if self._graph is not None:
            # cuBLAS keeps a workspace for each stream, so graphs that replay at once need different ones.
            current = torch.cuda.current_stream()
            stream = torch.cuda.Stream() if current == torch.cuda.default_stream() else current
            stream.wait_stream(current)
            with torch.cuda.stream(stream):
                function(*inputs)
            torch.cuda.synchronize()
            with torch.cuda.graph(self._graph, stream=stream):
                self._output = function(*inputs)
            # The first replay uploads the graph, which a server does before it takes requests.
            self._graph.replay()

    def replay(self) -> torch.Tensor:
        if self._graph is None:
            return self._function(*self._inputs)
        self._graph.replay()
        return self._output


def in_graph(function: Function, request: Request) -> Function:
    """Replays on the request's own tensors, so it is spared the copy of its inputs that real use would need."""
    graph = Graph(function, request)
    return lambda *_: graph.replay().clone()


@dataclasses.dataclass(frozen=True)
class Padding:
    """How a workload's requests are padded. A request is copied to the start of each axis of the graph's inputs."""

    # The cheapest first. A request takes the first that holds it.
    sizes: Sequence[Size]
    size_of: Callable[[Request], Size]
    example: Callable[[Size], Request]
    unpad: Callable[[torch.Tensor, Size], torch.Tensor]
    # The inputs whose padding must be zero. The others' holds what earlier requests left there.
    cleared: tuple[int, ...] = ()

    def padded_size(self, size: Size) -> Size:
        return next(padded for padded in self.sizes if all(map(operator.le, size, padded)))


class Padded:
    """Serves requests as serving systems do: copies in, replays the graph of the next size up, and copies out."""

    def __init__(self, padding: Padding, function_for: Callable[[Size, Request], Function]) -> None:
        """`function_for` is given each size and its graph's inputs."""
        self._padding = padding
        slots = {size: self._slot(size, function_for) for size in padding.sizes}
        # Finding a request's graph takes one bisection for each axis and one look-up.
        self._axes = [sorted(set(axis)) for axis in zip(*padding.sizes)]
        self._slots = {
            tuple(map(bisect.bisect_left, self._axes, size)): slots[padding.padded_size(size)]
            for size in itertools.product(*self._axes)
        }

    def _slot(
        self, size: Size, function_for: Callable[[Size, Request], Function]
    ) -> tuple[Graph, Request, list[tuple[int, ...]]]:
        inputs = self._padding.example(size)
        function, cleared = function_for(size, inputs), [inputs[index] for index in self._padding.cleared]

        def run_and_clear(*padded: torch.Tensor) -> torch.Tensor:
            output = function(*padded)
            # Clearing inside the graph, for the next request, costs the host no launch.
            if cleared:
                torch._foreach_zero_(cleared)
            return output

        return Graph(run_and_clear, inputs), inputs, [tensor.stride() for tensor in inputs]

    def __call__(self, *request: torch.Tensor) -> torch.Tensor:
        size = self._padding.size_of(request)
        graph, inputs, strides = self._slots[tuple(map(bisect.bisect_left, self._axes, size))]
        corners = [padded.as_strided(given.shape, steps) for padded, given, steps in zip(inputs, request, strides)]
        # One launch copies many small tensors, but its few blocks are slow on a large one.
        if len(request) > 1:
            torch._foreach_copy_(corners, request)
        else:
            corners[0].copy_(request[0])
        return self._padding.unpad(graph.replay(), size).clone()
