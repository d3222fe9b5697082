"""Try edits on the failing batch, and keep the first that cures it and does no harm."""

import ast
import math
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from itertools import islice

from fastnan.diagnosis.causes.evidence import Cause
from fastnan.diagnosis.causes.roots import Root
from fastnan.diagnosis.fixes.expression import Span, Written
from fastnan.diagnosis.fixes.listener import RESULT, Listener, count_changed, overheard
from fastnan.diagnosis.fixes.patching import Patcher, patcher_for
from fastnan.diagnosis.fixes.remedies import Edit, Patient, edits_for
from fastnan.diagnosis.replay.pauses import inspecting
from fastnan.diagnosis.replay.replayer import Reading, Replayer
from fastnan.diagnosis.tracing.calls import Call

_MOST_EDITS = 3
# How many times larger the loss or the gradient may be than with a wider margin.
_LOSS_RATIO, _GRADIENT_RATIO = 3, 5
_VANISHING_RATIO = 20
_SHORT = 40
_SAME = 1e-3


class Outcome(Enum):
    """What came of an edit."""

    CURED = auto()
    NOT_TRIED = auto()
    STILL_FAILS = auto()
    CHANGES_HEALTHY_VALUES = auto()
    HANGS_ON_THE_MARGIN = auto()  # the NaN has only become a huge or an arbitrary number


@dataclass(frozen=True)
class Result:
    """The outcome, and for a cure, the edit in words."""

    outcome: Outcome
    advice: str | None = None


def try_remedy(replayer: Replayer, written: Written, cause: Cause, call: Call, root: Root | None) -> Result:
    """Replay the batch with each of the cause's edits made to the running code."""
    patcher = patcher_for(written.line.code, written.source.text) if written.line.code else None
    if patcher is None:
        return Result(Outcome.NOT_TRIED)
    trial = _Trial(replayer, written, patcher, call.site.backward)
    before = trial.listen()
    with inspecting():
        edits = list(islice(edits_for(Patient(cause, call, root, written, before.inputs)), _MOST_EDITS))
    outcome = Outcome.NOT_TRIED
    for edit in edits:
        if advice := _in_words(edit, written):
            outcome = trial.outcome_of(edit, before)
            if outcome is Outcome.CURED:
                return Result(outcome, advice)
    return Result(outcome)


class _Trial:
    def __init__(self, replayer: Replayer, written: Written, patcher: Patcher, in_backward: bool) -> None:
        self._replayer, self._written, self._patcher = replayer, written, patcher
        self._in_backward = in_backward
        self._result = [] if isinstance(written.node, ast.stmt) else overheard(RESULT, written.span)

    def listen(self) -> Listener:
        """Replay the code as it is, to learn what the operation is given and what it returns."""
        spans = map(self._written.source.span, self._written.inputs)
        changes = [change for key, span in enumerate(spans) for change in overheard(key, span)]
        return self._run(changes, backward=self._in_backward)[1]

    def outcome_of(self, edit: Edit, before: Listener) -> Outcome:
        reading, after = self._run([(edit.span, edit.text)])
        if reading.symptom:
            return Outcome.STILL_FAILS
        with inspecting():
            if count_changed(before.results, after.results) > edit.may_move:
                return Outcome.CHANGES_HEALTHY_VALUES
        if edit.wider is None:
            return Outcome.CURED
        wider = self._run([(edit.span, edit.wider)])[0]
        return Outcome.HANGS_ON_THE_MARGIN if _differ(reading, wider, edit.must_not_matter) else Outcome.CURED

    def _run(self, changes: list[tuple[Span, str]], backward: bool = True) -> tuple[Reading, Listener]:
        listener = Listener()
        text = self._written.source.edited([*self._result[:1], *changes, *self._result[1:]])
        if (code := self._patcher.compiled(text, listener)) is None:
            return Reading("error"), listener
        return self._replayer.measure(partial(self._patcher.using, code), backward=backward), listener


def _differ(reading: Reading, wider: Reading, strictly: bool) -> bool:
    if strictly:
        return not math.isclose(reading.loss, wider.loss, rel_tol=_SAME, abs_tol=1e-6)
    is_huge = reading.loss > _LOSS_RATIO * wider.loss + 1 or reading.norm > _GRADIENT_RATIO * wider.norm + 1
    # One huge weight among normalised ones takes the rest of the loss to 0.
    return is_huge or wider.loss > _VANISHING_RATIO * reading.loss


def _in_words(edit: Edit, written: Written) -> str | None:
    """Quote enough of the source to single out the place. None if it cannot be put on one line."""
    source = written.source
    lines = source.lines_around(written.span)
    spans = [written.span] if len(written.text) <= _SHORT else [edit.span, written.span]
    span = next((s for s in spans if source[lines].count(source[s]) == 1), lines)
    old, new = source[span], source.edited([(edit.span, edit.text)], span)
    if "#" in old and span != lines:
        return None
    return f"replace `{' '.join(old.split())}` with `{' '.join(new.split())}`"
