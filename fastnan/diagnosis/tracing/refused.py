"""Decide whether a step raised because it met a non-finite value."""

import dis
from types import TracebackType

import torch

from fastnan.diagnosis.tracing.origins import Origin
from fastnan.diagnosis.tracing.provenance import Tracer
from fastnan.diagnosis.tracing.sites import Site
from fastnan.diagnosis.tracing.source import Line, Owner, owner, text_of
from fastnan.tensors.torch_internals import refused_by_distribution

# How far above a `raise` the test that leads to it may be.
_LINES_TO_RAISE = 3
_LINALG_ERROR = torch.linalg.LinAlgError  # type: ignore[attr-defined]
_TESTS = ("nan", "inf", "finite")


def refused_origin(error: Exception, tracer: Tracer) -> tuple[Origin, Line | None] | None:
    """Return the origin of the value that was refused and the line that refused it, if one was."""
    frames = _frames(error)
    lines = [Line(entry.tb_frame.f_code.co_filename, entry.tb_lineno) for entry in frames]
    line = next((line for line in reversed(lines) if owner(line.file) is not Owner.FRAMEWORK), None)
    if (value := refused_by_distribution(frames[-1].tb_frame)) is not None:
        origin = tracer.origin_of([value])
        return (origin, line) if origin else None
    if tracer.refused and (tracer.refused[0].line == line or tracer.refused[0].backward):
        return tracer.refused[1], line
    if tracer.tested:
        site, origin = tracer.tested
        failed_to_decompose = isinstance(error, _LINALG_ERROR) and site.line == line
        if failed_to_decompose or _is_own_check(frames[-1], site):
            return origin, line
    return None


def _frames(error: Exception) -> list[TracebackType]:
    frames, entry = [], error.__traceback__
    while entry is not None:
        frames.append(entry)
        entry = entry.tb_next
    return frames


def _is_own_check(raiser: TracebackType, test: Site) -> bool:
    """Recognise `assert loss.isfinite()`, and `if loss.isnan(): raise`."""
    code = raiser.tb_frame.f_code
    if dis.opname[code.co_code[raiser.tb_lasti]] != "RAISE_VARARGS":
        return False
    for line in test.lines:
        text = text_of(line) or ""
        is_near = line.file == code.co_filename and 0 <= raiser.tb_lineno - line.number <= _LINES_TO_RAISE
        if is_near and text.startswith(("assert", "if", "elif")) and any(word in text for word in _TESTS):
            return True
    return False
