"""Models and checks that the tests of `ingot.joint` share."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import ingot.joint


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width, bias=False)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Stack(nn.Module):
    """Its head has five rows, which neither two nor four ranks divide."""

    def __init__(self, depth=3, width=8):
        super().__init__()
        self.layers = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, 5)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


class Watch:
    """A pass that keeps the graphs that it is shown."""

    def __init__(self):
        self.graphs = []

    def __call__(self, graph):
        self.graphs.append(graph)


def targets(graph):
    return [str(node.target) for node in graph.graph.nodes if node.op == "call_function"]


def count(graph, word):
    return sum(word in target for target in targets(graph))


def outcome(model, *args, **kwargs):
    """The results of a call, the gradients of a sum over them, and the state afterwards."""
    args = [a.detach().clone().requires_grad_(a.requires_grad) if isinstance(a, torch.Tensor) else a for a in args]
    model.zero_grad()
    torch.manual_seed(1)
    results = model(*args, **kwargs)
    leaves = [r for r in torch.utils._pytree.tree_leaves(results) if isinstance(r, torch.Tensor) and r.requires_grad]
    sum((index + 1) * leaf.float().sin().sum() for index, leaf in enumerate(leaves)).backward()
    tensors = [a for a in args if isinstance(a, torch.Tensor)]
    return results, [t.grad for t in (*model.parameters(), *tensors)], tensors, model.state_dict()


def assert_trains_alike(model, *args, tolerance=0.0, calls=2, **options):
    compiled = ingot.joint.compile(copy.deepcopy(model), args, **options)
    for _ in range(calls):
        torch.testing.assert_close(outcome(compiled, *args), outcome(model, *args), rtol=tolerance, atol=tolerance)
    return compiled
