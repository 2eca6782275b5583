"""Saved steps. Loading them traces and compiles nothing, and imports nothing that does."""

from __future__ import annotations

import dataclasses
import inspect
import json
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ingot import model as runtime
from ingot.errors import InputError, PackageError
from ingot.joint import sources
from ingot.joint.call import Call, State
from ingot.joint.calling import Calling
from ingot.joint.halves import Chain, Crossing, joined
from ingot.joint.module import Compiled, as_module
from ingot.joint.step import Step

# The manifest's field for the steps.
FIELD = "training"
_MAX_HEADER = 100 << 20
_SETTINGS = (bool, int, float, str, torch.dtype)


def place_in_world() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def describe(model: torch.nn.Module) -> dict[str, str]:
    """The modules with their code and settings, the tensors that they hold, and where each rank is in the mesh."""
    call = Call.of(State(model), (), {})
    known: dict[Any, str] = {}

    def setting(value: Any) -> str | None:
        if inspect.isroutine(value):
            function = getattr(value, "__func__", value)
            return known.get(function) or known.setdefault(function, sources.code_of(function))
        plain = all(isinstance(item, _SETTINGS) for item in (value if isinstance(value, tuple) else [value]))
        return repr(value) if plain else None

    found = {"mesh": str([(mesh.mesh_dim_names, mesh.mesh.tolist()) for mesh in call.meshes])}
    for path, module in model.named_modules():
        attributes = {name: value for name, value in vars(module).items() if name[0] != "_" and name != "training"}
        texts = {name: setting(value) for name, value in (attributes | {"forward": module.forward}).items()}
        listed = ", ".join(f"{name}={text}" for name, text in sorted(texts.items()) if text is not None)
        found[f"module {path}" if path else "model"] = f"{type(module).__name__}({listed})"
    found |= {f"setting {path}": setting(value) or repr(value) for path, value in call.state.settings.values.items()}
    signature = call.signature()
    return found | {name: signature[name] for name in call.state_names()}


def _record(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The runtime checks these bytes against their checksum when it opens the file."""
    try:
        with open(path, "rb") as file:
            length = min(int.from_bytes(file.read(8), "little"), _MAX_HEADER)
            begin, end = json.loads(file.read(length))["__ingot__/manifest"]["data_offsets"]
            file.seek(8 + length + begin)
            manifest = json.loads(file.read(min(end - begin, os.fstat(file.fileno()).st_size)))
    except OSError as error:
        raise PackageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError):
        raise PackageError(f"{path} is damaged, or is not a package") from None
    if not isinstance(manifest, dict) or not isinstance(manifest.get(FIELD), dict):
        raise PackageError(f"{path} holds no training steps: expected a file that ingot.joint.save wrote")
    if manifest[FIELD].get("version") not in (1, 2):
        raise PackageError(f"{path} has steps of version {manifest[FIELD].get('version')}: expected 1 or 2")
    return manifest[FIELD]


def _compare(expected: dict[str, str], found: dict[str, str]) -> None:
    for name in expected | found:
        if expected.get(name) != found.get(name):
            wanted, got = expected.get(name, "nothing"), found.get(name, "nothing")
            raise InputError(f"the step was saved for another {name}: expected {wanted}, got {got}")


def _pass_names(joint_passes: Sequence[Any], passes: Sequence[Any]) -> dict[str, list[str]]:
    def names(given: Sequence[Any]) -> list[str]:
        return [p if isinstance(p, str) else f"{getattr(p, '__name__', type(p).__name__)}()" for p in given]

    joint = sorted(names(joint_passes), key=lambda name: name != "inductor_decomposition")
    return {"joint_passes": joint, "passes": names(passes)}


@dataclasses.dataclass
class _Steps:
    model: runtime.Model
    steps: list[tuple[Calling, list[dict[str, Any]], Chain | None]]
    described: dict[str, str]

    def __call__(self, call: Call) -> Step:
        _compare(self.described, describe(call.state.model))
        signature = call.signature()

        def differences(step: tuple[Calling, Any, Any]) -> int:
            return len(step[0].signature.items() ^ signature.items())

        calling, halves, chain = min(self.steps, key=differences)
        calling.check(signature)
        made = [Crossing(half["spans"], half["outputs"]).half(self.model.entry(half["entry"])) for half in halves]
        return Step(calling, *joined(made, chain), call)

    def __deepcopy__(self, memo: Any) -> _Steps:
        return self


def save(
    compiled: Compiled | Callable[[], Compiled], path: str | os.PathLike[str], *, world_size: int | None = None
) -> None:
    """Writes steps that were compiled with the `ingot` pass as one package, which holds no weights.

    Args:
        compiled: What `ingot.joint.compile` returned. With `world_size`, a function that makes the mesh and the model,
            shards it, and returns that.
        path: Where to write.
        world_size: Build for this many ranks, in a process that has no process group. The function is called once as
            each rank, and nothing is communicated. Without it, the package is for the calling rank alone.
    """
    from ingot.joint import saving

    saving.save(compiled, path, world_size)


def load(
    path: str | os.PathLike[str],
    model: Callable[..., Any],
    joint_passes: Sequence[Any] | None = None,
    passes: Sequence[Any] | None = None,
    *,
    host_ops: Any = None,
) -> Compiled:
    """Gives a module like `ingot.joint.compile`'s, whose steps come from a package. A call that has none is refused.

    Args:
        path: What `ingot.joint.save` wrote.
        model: The model, sharded as it was then. Its own parameters are the ones that are trained.
        joint_passes: With `passes`, the lists that the steps must have been compiled with. By default any will do.
        passes: See `joint_passes`.
        host_ops: The ops that the steps may ask PyTorch to run, as for `ingot.load`.
    """
    record, module = _record(path), as_module(model)
    rank, world_size = place_in_world()
    try:
        size, own = record["world_size"], record["ranks"].get(str(rank))
        # A step that was compiled with no process group communicates with no one.
        if size == 1 and world_size > 1 and not Call.of(State(module), (), {}).meshes:
            size, own = world_size, record["ranks"]["0"]
        if size != world_size:
            raise InputError(f"the step was saved for another mesh: expected {size} rank(s), got {world_size}")
        if own is None:
            raise InputError(
                f"the step was saved for rank {', '.join(record['ranks'])} alone, and this is rank {rank}; "
                "give ingot.joint.save a world_size to build it for all"
            )
        expected, chosen = dict(record["models"][own["model"]]), [record["steps"][index] for index in own["steps"]]
        steps = [
            (Calling.from_json(step["calling"]), step["halves"], Chain(**step["chain"]) if "chain" in step else None)
            for step in chosen
        ]
        listed, kind = expected["list of passes"], chosen[0]["device"]
        code = dict(record["code"][own["code"]]) if "code" in own else {}
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise PackageError(f"{path} is damaged: its record of steps cannot be read ({error!r})") from None
    if joint_passes is not None or passes is not None:
        listed = str(_pass_names(joint_passes or (), passes or ()))
    described = describe(module)
    _compare(expected, described | {"list of passes": listed})
    # A name that only one side reaches follows from an edit that both see, or from a module not yet imported.
    for name, text in sources.reachable(State(module)).items() if code else ():
        if code.get(name, text) != text:
            raise InputError(f"{name} has changed since the step was saved: expected {code[name]}, got {text}")
    devices = (tensor.device for tensor in Call.of(State(module), (), {}).tensors if tensor.device.type == kind)
    device = next(devices, None) or torch.empty(0, device=kind).device
    return Compiled(module, _Steps(runtime.load(path, device, host_ops=host_ops), steps, described))
