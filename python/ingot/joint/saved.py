"""Saved steps. Loading them traces and compiles nothing, and imports nothing that does."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ingot import model as runtime
from ingot._torch import training
from ingot.errors import InputError, PackageError
from ingot.joint import older
from ingot.joint.call import Call, State
from ingot.joint.calling import Calling, difference
from ingot.joint.context import Context
from ingot.joint.convention import BackwardChain, CallingConvention, joined
from ingot.joint.module import Compiled, as_module
from ingot.joint.step import Step

# The manifest's field for the steps.
FIELD = "training"
_MAX_HEADER = 100 << 20
VERSION = 3


def place_in_world() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def describe(state: State) -> dict[str, str]:
    """The modules, the tensors that they hold, and where each rank is in the mesh."""
    call = Call.of(state, (), {})
    found = {"mesh": str([(mesh.mesh_dim_names, mesh.mesh.tolist()) for mesh in call.meshes])}
    found |= {f"module {path}" if path else "model": type(module).__name__ for module, path in state.paths.items()}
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
    if manifest[FIELD].get("version") not in range(1, VERSION + 1):
        raise PackageError(f"{path} has steps of version {manifest[FIELD].get('version')}: expected 1 to {VERSION}")
    return manifest[FIELD]


def _refuse(changed: str | None) -> None:
    if changed:
        raise InputError(f"the step was saved for another {changed}")


def _pass_names(joint_passes: Sequence[Any], passes: Sequence[Any]) -> dict[str, list[str]]:
    def names(given: Sequence[Any]) -> list[str]:
        return [p if isinstance(p, str) else f"{getattr(p, '__name__', type(p).__name__)}()" for p in given]

    joint = sorted(names(joint_passes), key=lambda name: name != "inductor_decomposition")
    return {"joint_passes": joint, "passes": names(passes)}


@dataclasses.dataclass
class _Saved:
    calling: Calling
    entries: list[tuple[str, CallingConvention]]
    chain: BackwardChain | None
    context: Callable[[State], Context]

    @staticmethod
    def of(step: dict[str, Any], model: dict[str, str], code: dict[str, str]) -> _Saved:
        def context(state: State) -> Context:
            if "context" in step:
                return Context.from_json(step["context"], state)
            return Context([older.Guard(model, code, state)])

        chain = BackwardChain(**step["chain"]) if "chain" in step else None
        entries = [(each["entry"], CallingConvention(each["spans"], each["outputs"])) for each in step["halves"]]
        return _Saved(Calling.from_json(step["calling"]), entries, chain, context)

    def differences(self, signature: dict[str, str]) -> int:
        return sum(self.calling.signature.get(name) != text for name, text in signature.items())


@dataclasses.dataclass
class _Steps:
    model: runtime.Model
    steps: list[_Saved]
    described: dict[str, str]

    def __call__(self, call: Call) -> Step:
        _refuse(difference(self.described, describe(call.state)))
        signature, reasons = call.signature(), []
        for saved in sorted(self.steps, key=lambda saved: saved.differences(signature)):
            context = saved.context(call.state)
            if not (reason := context.difference()):
                whole = context.extend(call)
                # Versions 1 and 2 do not record PyTorch's switches.
                unknown = training.SETTINGS.keys() - saved.calling.signature.keys()
                reason = saved.calling.difference({k: v for k, v in whole.signature().items() if k not in unknown})
            if not reason:
                context.settle(whole)
                made = [convention.boxed(self.model.entry(name)) for name, convention in saved.entries]
                return Step(saved.calling, *joined(made, saved.chain), whole, context)
            reasons.append(reason)
        raise InputError(f"the step was saved for another {reasons[0]}")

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
        host_ops: The ops that the steps may ask PyTorch to run, as for `ingot.load`. A list adds to ATen's backward
            ops and their forward ops.
    """
    record, state = _record(path), State(as_module(model))
    rank, world_size = place_in_world()
    try:
        size, own = record["world_size"], record["ranks"].get(str(rank))
        # A step that was compiled with no process group communicates with no one.
        if size == 1 and world_size > 1 and not Call.of(state, (), {}).meshes:
            size, own = world_size, record["ranks"]["0"]
        if size != world_size:
            raise InputError(f"the step was saved for another mesh: expected {size} rank(s), got {world_size}")
        if own is None:
            raise InputError(
                f"the step was saved for rank {', '.join(record['ranks'])} alone, and this is rank {rank}; "
                "give ingot.joint.save a world_size to build it for all"
            )
        expected, chosen = dict(record["models"][own["model"]]), [record["steps"][index] for index in own["steps"]]
        code = dict(record["code"][own["code"]]) if "code" in own else {}
        steps = [_Saved.of(step, expected, code) for step in chosen]
        contexts = [step.context(state) for step in steps]
        listed, kind = expected["list of passes"], chosen[0]["device"]
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise PackageError(f"{path} is damaged: its record of steps cannot be read ({error!r})") from None
    if joint_passes is not None or passes is not None:
        listed = str(_pass_names(joint_passes or (), passes or ()))
    described = describe(state)
    if record["version"] < VERSION:
        expected = expected | {name: text for name, text in described.items() if older.is_about_modules(name)}
        expected = {
            name: text for name, text in expected.items() if name in described or not older.is_about_modules(name)
        }
    _refuse(difference(expected, described | {"list of passes": listed}))
    reasons = [context.difference() for context in contexts]
    _refuse(reasons[0] if all(reasons) else None)
    devices = (tensor.device for tensor in Call.of(state, (), {}).tensors if tensor.device.type == kind)
    device = next(devices, None) or torch.empty(0, device=kind).device
    host_ops = host_ops if isinstance(host_ops, Mapping) else [*training.paired_ops(), *(host_ops or ())]
    return Compiled(state.model, _Steps(runtime.load(path, device, host_ops=host_ops), steps, described))
