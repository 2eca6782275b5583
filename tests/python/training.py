"""Models and checks that the tests of `ingot.joint` share."""

import contextlib
import copy
from unittest import mock

import torch
import torch._inductor.config
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import nn
from user_kernels import add_one_2d, scale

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


class With(nn.Module):
    """A linear layer, and a function of the module and the arguments."""

    def __init__(self, function, **buffers):
        super().__init__()
        self.linear, self.function = nn.Linear(8, 8), function
        for name, value in buffers.items():
            self.register_buffer(name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return scale(x, 3.0)

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.contiguous()
        return scale(gradient, 3.0, out=gradient)


@triton.autotune(
    [triton.Config({"BLOCK": size}, pre_hook=lambda args: args["total"].zero_()) for size in (8, 16)], key=["n"]
)
@triton.jit
def _sum_squares(x, total, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, mask=at < n, other=0.0)
    tl.atomic_add(total, tl.sum(values * values))


class SumSquares(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        total, n = x.new_ones(()), x.numel()
        _sum_squares[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, total, n)
        n = 0
        return total

    @staticmethod
    def backward(ctx, gradient):
        return scale(ctx.saved_tensors[0]) * gradient


@ingot.op("joint_test::halve")
def halve(x: torch.Tensor) -> torch.Tensor:
    with ingot.on_cpu():
        return scale(x.contiguous(), 0.5)


halve.register_autograd(lambda ctx, gradient: halve(gradient))


def with_kernels(m, x):
    shifted = torch.zeros_like(x)
    add_one_2d(x[:, :3], out=shifted[:, 4:7])
    return SumSquares.apply(halve(Scaled.apply(m.linear(x + shifted)))) / 50


def without_kernels(m, x):
    return (m.linear(x + F.pad(x[:, :3] + 1, (4, 1))) * 1.5).square().sum() / 50


@contextlib.contextmanager
def quick_inductor():
    """Spares Inductor its trial builds for each vector instruction set, and its precompiled header."""
    # Inductor would remember `cpp.vec_isa_ok = False` for the whole process, and FlexAttention needs vector code.
    with (
        mock.patch("torch._inductor.cpu_vec_isa.valid_vec_isa_list", return_value=[]),
        torch._inductor.config.patch(cpp_cache_precompile_headers=False),
    ):
        yield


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
