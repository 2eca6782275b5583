"""Gives every entry its programs for one target."""

from __future__ import annotations

from collections.abc import Callable

from ingot.capture.weights import Weight
from ingot.launch.targets import Target
from ingot.lower.program import Program
from ingot.pipeline.cover import Cover
from ingot.pipeline.entries import Entry

Programs = list[tuple[Entry, list[Program]]]


def _mark_states(programs: Programs) -> bool:
    """Marks the weights that some program writes. True if another had folded one, and so must be made again."""
    every = [program for _, found in programs for program in found]
    for storage in (storage for program in every for storage in program.trace.tape.inputs):
        if storage.written and isinstance(storage.origin, Weight):
            storage.origin.state = True
    return any(weight.state for program in every if program.folded for weight in program.folded.sources)


def build_programs(
    entries: list[Entry],
    target: Target,
    built: dict[Target, Programs],
    optimize: bool,
    progress: Callable[[str], None],
    notes: list[str],
) -> Programs:
    """`built` has the programs of earlier targets, which serve this one too where they asked nothing about theirs."""

    def of(entry: Entry) -> list[Program]:
        for earlier in built.values():
            found = next(programs for other, programs in earlier if other is entry)
            if all(program.trace.portable for program in found):
                return found
        launcher = entry.subject.launcher
        cover = Cover(entry.subject, target, launcher.winners if launcher.target == target else {}, optimize, progress)
        cover.run(entry.arguments.examples)
        notes.extend(cover.notes)
        return cover.programs

    programs = [(entry, of(entry)) for entry in entries]
    return [(entry, of(entry)) for entry in entries] if _mark_states(programs) else programs
