"""Trains a small Llama made of `ingot.nn` layers, sharded and compiled as one joint graph.

    torchrun --standalone --nproc-per-node 4 examples/train_llama.py --shard 2 --tp 2 \\
        --compile.joint_passes fsdp_reshard_after_fwd --compile.passes transformer_block_bucketing

It uses one GPU for each rank, or else the CPU with gloo. The text is made up: each sequence counts in steps of its own.
"""

import argparse
import dataclasses
import gc
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import ingot.joint
import ingot.nn


@dataclasses.dataclass(frozen=True)
class Config:
    layers: int = 2
    width: int = 64
    heads: int = 8
    kv_heads: int = 4
    hidden: int = 128
    vocabulary: int = 64


class Attention(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.head = config.width // config.heads
        self.wq = ingot.nn.Linear(config.width, config.width, bias=False)
        self.wk = ingot.nn.Linear(config.width, config.kv_heads * self.head, bias=False)
        self.wv = ingot.nn.Linear(config.width, config.kv_heads * self.head, bias=False)
        self.wo = ingot.nn.Linear(config.width, config.width, bias=False)
        self.attend = ingot.nn.DotProductAttention(config.heads, self.head, config.kv_heads, qkv_format="bshd")

    def forward(self, x, angles):
        # Under tensor parallelism these hold only this rank's heads.
        q, k, v = (project(x).unflatten(-1, (-1, self.head)) for project in (self.wq, self.wk, self.wv))
        q, k = (ingot.nn.apply_rotary_pos_emb(t, angles, "bshd", fused=True) for t in (q, k))
        return self.wo(self.attend(q, k, v))


class Block(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.attention_norm, self.attention = ingot.nn.RMSNorm(config.width), Attention(config)
        self.mlp_norm, self.gate = ingot.nn.RMSNorm(config.width), ingot.nn.SwiGLU()
        self.up = ingot.nn.Linear(config.width, 2 * config.hidden, bias=False)
        self.down = ingot.nn.Linear(config.hidden, config.width, bias=False)

    def forward(self, x, angles):
        x = x + self.attention(self.attention_norm(x), angles)
        return x + self.down(self.gate(self.up(self.mlp_norm(x))))


class Llama(torch.nn.Module):
    """Gives the loss, so that it is part of the compiled step."""

    def __init__(self, config):
        super().__init__()
        self.embedding = torch.nn.Embedding(config.vocabulary, config.width)
        self.rotary = ingot.nn.RotaryPositionEmbedding(config.width // config.heads)
        self.layers = torch.nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = ingot.nn.RMSNorm(config.width)
        self.output = ingot.nn.Linear(config.width, config.vocabulary, bias=False)

    def forward(self, tokens, labels):
        x, angles = self.embedding(tokens), self.rotary(tokens.shape[1])
        for layer in self.layers:
            x = layer(x, angles)
        return F.cross_entropy(self.output(self.norm(x)).flatten(0, 1).float(), labels.flatten())


def split_tensors(model, mesh):
    """PyTorch's tensor parallelism. Between the products, each rank has a part of the sequence."""
    part, whole = Shard(1), Replicate()
    for layer in model.layers:
        # Each rank's rows must hold a part of the gate, then the same part of what it gates.
        weight = layer.up.weight.detach()
        weight.copy_(weight.unflatten(0, (2, mesh.size(), -1)).transpose(0, 1).flatten(0, 2).clone())
        plan = {
            "attention_norm": SequenceParallel(),
            "attention": PrepareModuleInput(input_layouts=(part, None), desired_input_layouts=(whole, None)),
            "attention.w[qkv]": ColwiseParallel(),
            "attention.wo": RowwiseParallel(output_layouts=part),
            "mlp_norm": SequenceParallel(),
            "up": ColwiseParallel(input_layouts=part),
            "down": RowwiseParallel(output_layouts=part),
        }
        parallelize_module(layer, mesh, plan)
    plan = {
        "embedding": RowwiseParallel(input_layouts=whole, output_layouts=part),
        "norm": SequenceParallel(),
        "output": ColwiseParallel(input_layouts=part, output_layouts=whole),
    }
    parallelize_module(model, mesh, plan)


def batches(config, rows, length, device, part=0, parts=1):
    """This part of each batch, which is the same whatever the number of parts."""
    generator = torch.Generator().manual_seed(1)
    while True:
        start = torch.randint(config.vocabulary, (rows, 1), generator=generator)
        stride = torch.randint(1, 4, (rows, 1), generator=generator)
        text = ((start + stride * torch.arange(length + 1)) % config.vocabulary).chunk(parts)[part].to(device)
        yield text[:, :-1].contiguous(), text[:, 1:].contiguous()


def parse(arguments):
    def names(text):
        return [name for name in text.split(",") if name]

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--shard", "--parallelism.data_parallel_shard_degree", type=int, help="by default all ranks that --tp leaves")
    add("--tp", "--parallelism.tensor_parallel_degree", type=int, default=1, help="the tensor-parallel degree")
    add("--compile.joint_passes", dest="joint_passes", type=names, default=[], help="names, between commas")
    add("--compile.passes", dest="passes", type=names, default=[], help="names, between commas")
    add("--compile.dump", dest="dump", help="a folder for the graphs")
    add("--eager", action="store_true", help="do not compile")
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--steps", type=int, default=10)
    add("--batch", type=int, default=8, help="sequences in a step, over all ranks")
    add("--length", type=int, default=32, help="tokens in a sequence")
    for field in dataclasses.fields(Config):
        add(f"--{field.name}", type=int, default=field.default)
    options = parser.parse_args(arguments)
    world = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))
    options.shard = world // max(options.tp, 1) if options.shard is None else options.shard
    if min(options.shard, options.tp) < 1 or world % (options.shard * options.tp):
        parser.error(f"--shard {options.shard} times --tp {options.tp} must divide the {world} ranks")
    if options.batch % (world // options.tp):
        parser.error(f"--batch {options.batch} must be a multiple of the {world // options.tp} data-parallel ranks")
    if any(size % options.tp for size in (options.kv_heads, options.hidden, options.vocabulary, options.length)):
        parser.error(f"--tp {options.tp} must divide --kv_heads, --hidden, --vocabulary and --length")
    return options


def train(options):
    """Gives each step's loss, over all ranks, and its gradients' norm."""
    config = Config(**{field.name: getattr(options, field.name) for field in dataclasses.fields(Config)})
    torch.manual_seed(0)
    with torch.device(options.device):
        model = Llama(config)
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    parts = world // options.tp
    if dist.is_initialized():
        sizes = (parts // options.shard, options.shard, options.tp)
        mesh = init_device_mesh(options.device, sizes, mesh_dim_names=("replicas", "shards", "tp"))
        if options.tp > 1:
            split_tensors(model, mesh["tp"])
        data = mesh["shards"] if parts == options.shard else mesh["replicas", "shards"]
        ingot.joint.shard(model, data, param_dtype=torch.bfloat16 if options.device == "cuda" else None)
    text = batches(config, options.batch, options.length, options.device, rank // options.tp, parts)
    if not options.eager:
        example = next(batches(config, options.batch // parts, options.length, options.device))
        model = ingot.joint.compile(model, example, options.joint_passes, options.passes, dump=options.dump)
    optimiser, history = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    for step in range(options.steps):
        loss = model(*next(text))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        loss = loss.detach() / world
        if world > 1:
            dist.all_reduce(loss)
        history.append((loss.item(), (norm.full_tensor() if isinstance(norm, DTensor) else norm).item()))
        if rank == 0:
            print(f"step {step + 1}: loss {history[-1][0]:.6f}, gradient norm {history[-1][1]:.6f}", flush=True)
    return history


def main():
    options = parse(None)
    if "RANK" in os.environ:
        if options.device == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl" if options.device == "cuda" else "gloo")
    train(options)
    if dist.is_initialized():
        # CUDA graphs that hold NCCL's work must be gone before its groups are.
        gc.collect()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
