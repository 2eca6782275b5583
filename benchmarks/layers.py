"""Times ingot.nn: RoPE and the norms against a copy's bandwidth, and a compiled layer against plain PyTorch's."""

from __future__ import annotations

import argparse
import functools
import statistics
import sys
import time
from collections.abc import Callable, Sequence

import torch
from rows import Rows, copies, parse
from torch import Tensor
from torch.nn import functional

from ingot import nn

BANDWIDTH_TARGET, BF16_TARGET, FP8_TARGET = 0.8, 1.0, 1.2
HEAD = 128
MODES = ("default", "reduce-overhead")
HEAD_START_CYCLES = 20_000_000
Run = Callable[[], object]


def _on_the_clock(run: Run, repeats: int, device: str) -> float:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    began = time.perf_counter()
    for _ in range(repeats):
        run()
    wait()
    return time.perf_counter() - began


def _on_the_gpu(run: Run, repeats: int) -> float:
    """The GPU is kept busy until the host has queued every call, so that only the kernels count."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(HEAD_START_CYCLES)
    start.record()
    for _ in range(repeats):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def host_seconds(run: Run, device: str) -> float:
    """How long a call takes to return when the device is idle."""
    times = []
    for _ in range(9 if device == "cuda" else 1):
        if device == "cuda":
            torch.cuda.synchronize()
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def seconds(runs: Sequence[Run], device: str, *, with_host: bool = True) -> list[float]:
    """Each one's median. They take turns, since a GPU's clock drifts with its temperature."""
    rounds, repeats = (9, 10) if device == "cuda" else (1, 1)
    timer = functools.partial(_on_the_clock, device=device) if with_host or device == "cpu" else _on_the_gpu
    times = [[timer(run, repeats) / repeats for run in runs] for _ in range(1 + rounds)]
    return [statistics.median(own) for own in zip(*times[1:])]


def check(got: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> float:
    error = max(float((a.float() - b.float()).norm() / b.float().norm()) for a, b in zip(got, expected, strict=True))
    if not error <= tolerance:
        raise ValueError(f"wrong results: relative error {error}")
    return error


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return (x * cos + torch.cat([-high, low], -1) * sin).to(x.dtype)


def kernel(name: str, x: Tensor, backward: bool) -> tuple[Run, int]:
    """A checked call on `x`, which is [tokens, width], and the bytes that it must move."""
    x, part = x.detach().requires_grad_(backward), slice(0, 256)
    if name == "RoPE":
        x = x.view(len(x) // 4, 4, -1, HEAD)
        freqs = nn.RotaryPositionEmbedding(HEAD).to(x.device)(len(x))
        ours = functools.partial(nn.apply_rotary_pos_emb, freqs=freqs, fused=True)
        plain = functools.partial(rotated, cos=freqs[part].cos(), sin=freqs[part].sin())
        parameters = []
    else:
        ours = getattr(nn, name)(x.shape[1], device=x.device, dtype=x.dtype)
        plain = getattr(torch.nn, name)(x.shape[1], 1e-5, device=x.device)
        parameters = list(ours.requires_grad_(backward).parameters())
    wide = x[part].detach().float().requires_grad_()
    out, expected = ours(x), plain(wide)
    check([out[part].detach()], [expected.detach()], 0.01)
    if not backward:
        return lambda: ours(x), 2 * x.nbytes
    grad = torch.randn_like(out)
    run = functools.partial(torch.autograd.grad, out, [x, *parameters], grad, retain_graph=True)
    check([run()[0][part]], torch.autograd.grad(expected, wide, grad[part].float()), 0.01)
    return run, (2 if name == "RoPE" else 3) * x.nbytes


def plain_layer(p: dict[str, Tensor], x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`TransformerLayer` with its defaults and no dropout, on the same parameters."""

    def norm(x: Tensor, owner: str) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], p[f"{owner}.layer_norm_weight"], p[f"{owner}.layer_norm_bias"])

    def linear(x: Tensor, prefix: str) -> Tensor:
        return functional.linear(x, p[f"{prefix}weight"], p[f"{prefix}bias"])

    owner = "self_attention.layernorm_qkv"
    normed = norm(x, owner)
    q, k, v = (linear(normed, f"{owner}.{part}_").unflatten(-1, (-1, HEAD)) for part in ("query", "key", "value"))
    heads = (t.permute(1, 2, 0, 3) for t in (rotated(q, cos, sin), rotated(k, cos, sin), v))
    attended = functional.scaled_dot_product_attention(*heads, is_causal=True).permute(2, 0, 1, 3).flatten(2)
    x = x + linear(attended, "self_attention.proj.")
    inner = functional.gelu(linear(norm(x, "layernorm_mlp"), "layernorm_mlp.fc1_"), approximate="tanh")
    return x + linear(inner, "layernorm_mlp.fc2_")


def layer_steps(width: int, tokens: int, device: str) -> dict[tuple[str, str], Callable[[], list[Tensor]]]:
    """Compiled forward and backward passes, which give the result and all gradients."""
    options = {"hidden_dropout": 0, "attention_dropout": 0, "params_dtype": torch.bfloat16, "device": device}
    layer = nn.TransformerLayer(width, 4 * width, width // HEAD, **options)
    parameters, freqs = dict(layer.named_parameters()), nn.RotaryPositionEmbedding(HEAD).to(device)(tokens)
    x, grad = (torch.randn(tokens, 1, width, dtype=torch.bfloat16, device=device) for _ in range(2))
    wanted, cos, sin = [x.requires_grad_(), *parameters.values()], freqs.cos().bfloat16(), freqs.sin().bfloat16()
    backend = "inductor" if device == "cuda" else "aot_eager"

    def step(function: Callable[..., Tensor], name: str) -> list[Tensor]:
        torch.compiler.cudagraph_mark_step_begin()
        if name == "plain":
            out = function(parameters, x, cos, sin)
        else:
            with nn.fp8_autocast(enabled=name == "FP8"):
                out = function(x, rotary_pos_emb=freqs)
        return [out.detach(), *torch.autograd.grad(out, wanted, grad)]

    return {
        (name, mode): functools.partial(step, torch.compile(f, fullgraph=True, backend=backend, mode=mode), name)
        for mode in (MODES if device == "cuda" else MODES[:1])
        for name, f in (("plain", plain_layer), ("bf16", layer), ("FP8", layer))
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", action="store_true", help="also list the kernels of each layer's step")
    arguments, table = parse(parser), Rows()
    device, on_gpu = arguments.device, arguments.device == "cuda"
    width, tokens = (4096, 4096) if on_gpu else (128, 64)

    def verdict(value: float, target: float) -> str:
        return ("met" if value >= target else "MISSED") if on_gpu else ""

    # Ten times the size of the L2 cache.
    x = torch.randn(16 * tokens, width, dtype=torch.bfloat16, device=device)
    baselines = copies(x)

    def bandwidth(name: str, backward: bool) -> str:
        run, moved = kernel(name, x, backward)
        taken, *copying = seconds([run, *baselines], device, with_host=False)
        share = (moved / taken) / (2 * x.nbytes / min(copying))
        return f"{taken * 1e6:,.0f} | {moved / taken / 1e9:,.0f} | {share:.0%} | {verdict(share, BANDWIDTH_TARGET)}"

    print(f"\n| bf16, {len(x):,} x {width:,} | µs | GB/s | Of a copy | Target of 80% |\n|---|--:|--:|--:|---|")
    for name in ("RoPE", "RMSNorm", "LayerNorm"):
        for backward in (False, True):
            title = f"{name} {'backward' if backward else 'forward'}"
            table.report(title, functools.partial(bandwidth, name, backward))

    steps = layer_steps(width, tokens, device)

    peers = [step for (name, _), step in steps.items() if name == "plain"]

    def speed(step: Callable[[], list[Tensor]], target: float, tolerance: float) -> str:
        expected = peers[0]()
        # The first FP8 step only learns the scales, and a CUDA graph is replayed from the third.
        for _ in range(3):
            step()
        error = check(step(), expected, tolerance)
        ours, *others = seconds([step, *peers], device)
        ratio = min(others) / ours
        times = " | ".join(f"{taken * 1e3:.2f}" for taken in (ours, host_seconds(step, device), min(others)))
        return f"{times} | {ratio:.3f} | {error:.3f} | {target:g} {verdict(ratio, target)}"

    print(f"\n| Width {width:,}, {tokens:,} tokens | ms | Host, ms | Best plain, ms | Speed-up | Error | Target |")
    print("|---|--:|--:|--:|--:|--:|---|")
    for (name, mode), step in steps.items():
        if name != "plain":
            limits = (FP8_TARGET, 0.35) if name == "FP8" else (BF16_TARGET, 0.05)
            table.report(f"{name}, {mode}", functools.partial(speed, step, *limits))
    for key, step in steps.items() if arguments.profile else ():
        if (name := ", ".join(key)) not in table.failures:
            with torch.profiler.profile() as profile:
                step()
            order = "self_device_time_total" if on_gpu else "self_cpu_time_total"
            print(f"\n{name}\n{profile.key_averages().table(sort_by=order, row_limit=30)}")
    sys.exit(1 if table.failures else 0)


if __name__ == "__main__":
    main()
