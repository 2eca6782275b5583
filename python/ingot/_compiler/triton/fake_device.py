"""Answers questions about the GPU for a target, so that launchers work when that GPU is absent."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from triton.backends.compiler import GPUTarget

from ingot._compiler.triton import amd
from ingot._compiler.triton.targets import Target
from ingot._torch import patches

# A launcher may keep the SM count that it was told for one target, and use it for the next.
SM_COUNTS_TOLD: set[int] = set()


@dataclasses.dataclass
class Questions:
    """`asked` turns true once an answer has depended on which target this is."""

    target: Target
    asked: bool = False
    asked_sm_count: bool = False
    # How often a stream or an event has been used, which sets the launches before apart from those after.
    barriers: int = 0

    def about(self, answer: Callable[[Target], Any]) -> Callable[..., Any]:
        def ask(*args: Any, **kwargs: Any) -> Any:
            self.asked = True
            return answer(self.target)

        return ask

    def tell_sm_count(self) -> None:
        self.asked_sm_count = True
        SM_COUNTS_TOLD.add(self.target.sm_count)

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self.barriers += 1


def properties(target: Target) -> Any:
    return types.SimpleNamespace(
        name=target.product,
        major=target.capability[0],
        minor=target.capability[1],
        multi_processor_count=target.sm_count,
        total_memory=target.total_memory,
        shared_memory_per_block=target.shared_memory if target.is_amd else 48 << 10,
        shared_memory_per_block_optin=target.shared_memory,
        shared_memory_per_multiprocessor=target.shared_memory + 1024,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        warp_size=target.warp_size,
        L2_cache_size=40 << 20,
        gcnArchName=target.name if target.is_amd else target.product,
    )


def _watched_properties(questions: Questions) -> Callable[..., Any]:
    class Properties(types.SimpleNamespace):
        def __getattribute__(self, name: str) -> Any:
            if name == "multi_processor_count":
                questions.tell_sm_count()
            return super().__getattribute__(name)

    return questions.about(lambda target: Properties(**vars(properties(target))))


def _triton_target(target: Target) -> GPUTarget:
    return amd.gpu_of(target) if target.is_amd else GPUTarget("cuda", target.arch, 32)


def _triton_properties(questions: Questions) -> Callable[..., Any]:
    class Properties(collections.UserDict[str, int]):
        def __getitem__(self, name: str) -> int:
            if name == "multiprocessor_count":
                questions.tell_sm_count()
            return super().__getitem__(name)

    return questions.about(
        lambda target: Properties(
            max_shared_mem=target.shared_memory,
            max_num_regs=65536,
            multiprocessor_count=target.sm_count,
            warpSize=target.warp_size,
        )
    )


class _Guard(contextlib.nullcontext):  # type: ignore[type-arg]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(self)


def _inert_stream(questions: Questions) -> type:
    class Inert(_Guard):
        """A stream or an event. Work is recorded in program order, and the runtime places it."""

        cuda_stream = 0

        def _use(self, *args: Any, **kwargs: Any) -> Any:
            questions.barrier()
            return self

        wait_stream = wait_event = record_event = record = wait = synchronize = __enter__ = _use
        __exit__ = staticmethod(questions.barrier)

    return Inert


@contextlib.contextmanager
def triton_driver(questions: Questions) -> Iterator[None]:
    """A driver for Triton that only answers."""
    answering = types.SimpleNamespace(
        get_current_target=questions.about(_triton_target),
        get_current_device=lambda: 0,
        get_current_stream=lambda device=None: 0,
        get_active_torch_device=lambda: torch.device("cuda", 0),
        get_device_capability=questions.about(lambda target: target.capability),
        get_device_interface=lambda: torch.cuda,
        utils=types.SimpleNamespace(get_device_properties=lambda device=None: _triton_properties(questions)()),
    )
    with patches.triton_driver(answering):
        yield


@contextlib.contextmanager
def answers(target: Target) -> Iterator[Questions]:
    """Inside, `torch.cuda` and Triton's driver describe `target` to this thread."""
    questions = Questions(target)
    replaced: dict[str, Any] = {
        "get_device_properties": _watched_properties(questions),
        "get_device_capability": questions.about(lambda target: target.capability),
        "get_device_name": questions.about(lambda target: target.product),
        "is_bf16_supported": lambda *args, **kwargs: True,
        "current_device": lambda: 0,
        "set_device": lambda device: None,
        "synchronize": questions.barrier,
        "is_current_stream_capturing": lambda: False,
        **dict.fromkeys(("device", "device_of"), _Guard),
        **dict.fromkeys(("stream", "Stream", "Event", "current_stream", "default_stream"), _inert_stream(questions)),
    }
    with triton_driver(questions), patches.cuda(replaced, questions.barrier):
        yield questions
