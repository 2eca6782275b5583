"""How a step is called, as plain data: what it was traced for, and what forward and backward take and give."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from ingot._torch import training
from ingot._torch.training import pytree
from ingot.errors import ExportError, InputError


def encode_placement(placement: Any) -> list[Any] | None:
    """None for the kinds that only PyTorch's own ops can interpret."""
    if isinstance(placement, training.StridedShard):
        return ["strided", placement.dim, int(placement.split_factor)]
    if type(placement) is Partial:
        return ["partial", placement.reduce_op]
    if type(placement) is Shard:
        return ["shard", placement.dim]
    return ["replicate"] if type(placement) is Replicate else None


def _decode_placement(kind: str, *values: Any) -> Any:
    if kind == "strided":
        return training.StridedShard(values[0], split_factor=values[1])
    return {"partial": Partial, "shard": Shard, "replicate": Replicate}[kind](*values)


def _mesh_name(mesh: DeviceMesh) -> list[list[Any]]:
    return [[name, size] for name, size in zip(mesh.mesh_dim_names or [""] * mesh.ndim, mesh.shape)]


@dataclasses.dataclass
class TensorMeta:
    """A local tensor's layout; for a DTensor, `whole` has the mesh, the placements and the global layout."""

    dtype: str
    shape: list[int]
    strides: list[int]
    device: str
    whole: dict[str, Any] | None = None

    @staticmethod
    def of(tensor: torch.Tensor) -> TensorMeta:
        part, whole = training.local(tensor), None
        if isinstance(tensor, DTensor):
            whole = {
                "mesh": _mesh_name(tensor.device_mesh),
                "placements": [encode_placement(placement) or [repr(placement)] for placement in tensor.placements],
                "shape": list(tensor.shape),
                "strides": list(tensor.stride()),
            }
        return TensorMeta(
            str(part.dtype).removeprefix("torch."), [*part.shape], [*part.stride()], part.device.type, whole
        )

    def spec(self, meshes: Sequence[DeviceMesh]) -> Any:
        """DTensor's description of this tensor, on whichever mesh or slice of one fits; None for a plain tensor."""
        if self.whole is None:
            return None
        wanted = self.whole["mesh"]
        names = tuple(name for name, _ in wanted)
        slices = (mesh[names] for mesh in meshes if set(names) <= set(mesh.mesh_dim_names or ()))
        mesh = next((m for group in (meshes, slices) for m in group if _mesh_name(m) == wanted), None)
        if mesh is None:
            raise InputError(f"the step gives a tensor on the mesh {wanted}, but no parameter or argument lies on it")
        placements = [_decode_placement(*placement) for placement in self.whole["placements"]]
        dtype = getattr(torch, self.dtype)
        return training.make_spec(mesh, placements, self.whole["shape"], self.whole["strides"], dtype)

    def __str__(self) -> str:
        # The stride of an axis of one element means nothing.
        strides = [stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides)]
        text = f"{self.dtype} {self.shape} with strides {strides} on {self.device}"
        if self.whole is None:
            return text
        return f"{text}, part of {self.whole['shape']} as {self.whole['placements']} over {self.whole['mesh']}"


def difference(expected: dict[str, str], found: dict[str, str]) -> str | None:
    for name in expected | found:
        if expected.get(name) != found.get(name):
            return f"{name}: expected {expected.get(name, 'nothing')}, got {found.get(name, 'nothing')}"
    return None


@dataclasses.dataclass
class Calling:
    """`forward(inputs)` gives the results, a new value for each of `updated`, and any tensors that it saves.

    `backward([*kept inputs, *saved, *tangents])` gives the `gradients`, and a new value for each of `updated_later`.
    If there are `gates`, the last tangent has a flag for each: whether one of those results has a gradient.
    The inputs are the local tensors of the model's state, then those among the arguments. Numbers are indices.
    """

    signature: dict[str, str]
    names: list[str]
    state: int
    structure: Any
    constants: dict[int, Any]
    results: list[TensorMeta]
    tangents: dict[int, TensorMeta]
    gradients: dict[int, TensorMeta]
    updated: list[int]
    updated_later: list[int]
    # Whether the graphs address memory from its start, so that an input must not be a view at an offset.
    absolute: bool = False
    kept: list[int] = dataclasses.field(default_factory=list)
    # The results that share memory with a saved tensor.
    watched: list[int] = dataclasses.field(default_factory=list)
    # How many of the last results forward does not return, but stores in Python.
    stored: int = 0
    # The rest is for a step with several tangents. See `Routes`.
    gates: list[list[int]] = dataclasses.field(default_factory=list)
    sources: list[list[int]] = dataclasses.field(default_factory=list)
    writers: list[list[list[int]]] = dataclasses.field(default_factory=list)
    upstream: dict[int, list[int]] = dataclasses.field(default_factory=dict)

    @property
    def forward_outputs(self) -> int:
        return len(self.results) + len(self.updated)

    def difference(self, signature: dict[str, str]) -> str | None:
        return difference(self.signature, signature)

    def to_json(self) -> dict[str, Any]:
        data = dataclasses.asdict(dataclasses.replace(self, structure=None))
        if odd := [c for c in self.constants.values() if not isinstance(c, bool | int | float | str | None)]:
            raise ExportError(f"a saved step returns tensors, numbers and strings, not a {type(odd[0]).__name__}")
        try:
            return data | {"structure": pytree.treespec_dumps(self.structure)}
        except (NotImplementedError, ValueError) as error:
            raise ExportError(f"a saved step cannot describe the container that the model returns: {error}") from error

    @staticmethod
    def from_json(data: dict[str, Any]) -> Calling:
        read = {
            "structure": pytree.treespec_loads(data["structure"]),
            "constants": {int(index): value for index, value in data["constants"].items()},
            "results": [TensorMeta(**meta) for meta in data["results"]],
            "tangents": {int(index): TensorMeta(**meta) for index, meta in data["tangents"].items()},
            "gradients": {int(index): TensorMeta(**meta) for index, meta in data["gradients"].items()},
            "upstream": {int(index): others for index, others in data.get("upstream", {}).items()},
        }
        return Calling(**(data | read))
