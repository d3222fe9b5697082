"""Turn the origin of a fatal value into a `Diagnosis`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from fastnan.diagnosis import causes
from fastnan.diagnosis.causes.evidence import UNKNOWN, Cause, Evidence
from fastnan.diagnosis.causes.stored import already_bad, outlying_rows, with_huge_values
from fastnan.diagnosis.layout import Layout
from fastnan.diagnosis.operands import summarise
from fastnan.diagnosis.record import Diagnosis, Mention, Phase
from fastnan.diagnosis.replay.operators import UNINITIALISED
from fastnan.diagnosis.replay.pauses import inspecting
from fastnan.diagnosis.replay.replayer import Replayer, Symptom
from fastnan.diagnosis.rows import Rows, RowSearch, failing_pairs, guesses_from
from fastnan.diagnosis.tracing.calls import Call, CallCatcher
from fastnan.diagnosis.tracing.origins import Birth, Journey, Origin, Stored, stored_tensors
from fastnan.diagnosis.tracing.sites import Site
from fastnan.diagnosis.tracing.source import Line, Owner, cell_name, context_of, mention, owner, text_of
from fastnan.tensors.values import floats, magnitude, non_finite, real

_MAX_OPERANDS = 6
# Of a tensor with huge values, the elements within this factor of the largest are the huge ones.
_HUGE_RANGE = 1e3


@dataclass(frozen=True)
class Trace:
    """What following the fatal value found."""

    symptom: Symptom
    origin: Origin
    refused_at: Line | None = None


class Findings:
    """Builds the diagnosis of one traced failure."""

    def __init__(self, replayer: Replayer, layout: Layout, trace: Trace) -> None:
        self._replayer, self._layout, self._trace = replayer, layout, trace
        self._stored = list(stored_tensors(replayer.batch, replayer.paths))
        self._data = [stored for stored in self._stored if stored.holder == "batch"]

    def diagnosis(self, with_rows: bool) -> Diagnosis:
        """Explain the failure, and find its rows."""
        origin = self._trace.origin
        if isinstance(origin.start, Birth):
            diagnosis, guesses, fallback = self._born(origin.start, origin.journey)
        else:
            with inspecting():
                diagnosis, guesses, fallback = self._found(origin.start, origin.journey)
        if self._trace.refused_at:
            mentions = (*diagnosis.mentions, mention("refused at", self._trace.refused_at))
            diagnosis = replace(diagnosis, mentions=mentions)
        if diagnosis.phase == "parameter" or not with_rows:
            return diagnosis
        with inspecting():
            guesses += [outlying_rows(stored, self._layout) for stored in self._data]
        rows = RowSearch(self._replayer, self._layout, self._trace.symptom).find(guesses)
        return replace(diagnosis, rows=rows or fallback)

    def _found(self, stored: Stored, journey: Journey) -> tuple[Diagnosis, list[Rows], Rows]:
        """Describe a value that was there before the step, with guesses at its rows."""
        use, operands = journey.first_use, (summarise(stored.values),)
        if stored.holder == "unknown":
            cause = already_bad(stored, "tensor")
            diagnosis = self._located("forward", cause, use or Site("the step"))
            guesses = list(guesses_from(non_finite(stored.values), self._layout.size))
            return replace(diagnosis, operands=operands), guesses, ()
        mentions = (mention("first used at", use.line),) if use and use.line else ()
        if stored.holder != "batch":
            cause = already_bad(stored, stored.holder)
            module = self._replayer.paths[stored.module] if stored.module is not None else None
            diagnosis = Diagnosis("parameter", cause.text, module=module, operands=operands, hint=cause.hint)
            return replace(diagnosis, mentions=mentions, tensor=stored.name), [], ()
        met_weights = any(
            list(m.parameters(recurse=False)) and not list(m.children()) for m in journey.modules
        )
        side = self._layout.side(stored.path, entered_model=bool(journey.modules), met_weights=met_weights)
        cause = already_bad(stored, side)
        diagnosis = Diagnosis(side, cause.text, operands=operands, hint=cause.hint)
        own = self._bad_rows(stored)
        everywhere = tuple(sorted({row for other in self._data for row in self._bad_rows(other)}))
        return replace(diagnosis, mentions=mentions, tensor=stored.name), [own, everywhere], own

    def _bad_rows(self, stored: Stored) -> Rows:
        return self._layout.nonfinite_rows(stored.path)

    def _born(self, birth: Birth, journey: Journey) -> tuple[Diagnosis, list[Rows], Rows]:
        """Describe a value that the step made, with guesses at its rows."""
        site, symptom = birth.site, self._trace.symptom
        # Keeping every suspect call's operands would cost memory, so one more replay fetches the right ones.
        catcher = CallCatcher({birth.call, site.forward_call})
        in_backward = symptom in ("gradient", "huge_gradient", "error")
        with self._replayer.replay(self._replayer.batch, catcher, backward=in_backward):
            pass
        is_hidden = symptom == "gradient" and not site.backward
        call, differentiated = catcher.calls.get(birth.call), catcher.calls.get(site.forward_call)
        with inspecting():
            evidence = self._evidence(replace(call, site=site), birth) if call else None
            if evidence is None:
                cause = UNKNOWN
            elif symptom == "huge_gradient":
                cause = causes.explain_growth(evidence)
            else:
                cause = causes.explain(evidence, differentiated)
            cause = with_huge_values(cause, self._stored, self._layout)
            cause = causes.hidden_from_loss(cause) if is_hidden else cause
            shown = differentiated or call
            operands = tuple(map(summarise, shown.operands[:_MAX_OPERANDS])) if shown else ()
            elements = evidence.elements if evidence else birth.elements
            guesses = [] if elements is None else list(guesses_from(elements, self._layout.size))
            pairs = () if elements is None else failing_pairs(elements, self._layout.size)
        diagnosis = self._located("backward" if site.backward or is_hidden else "forward", cause, site)
        mentions = (*diagnosis.mentions, *_story(birth, journey.first_backward_use if is_hidden else None))
        return replace(diagnosis, operands=operands, mentions=mentions), guesses, pairs

    def _evidence(self, call: Call, birth: Birth) -> Evidence | None:
        """Return None if the second replay took another course than the first."""
        output = floats(call.outputs[birth.output]) if call.operator.name == birth.operator else None
        if output is None:
            return None
        if self._trace.symptom == "huge_gradient":
            return Evidence(call, output, real(output).abs() > magnitude(output) / _HUGE_RANGE)
        elements = non_finite(output)
        if birth.elements is not None and birth.elements.shape == elements.shape:
            elements &= birth.elements
        is_garbage = birth.operator in UNINITIALISED
        return (
            Evidence(call, output, elements, birth.mask is not None) if elements.any() or is_garbage else None
        )

    def _located(self, phase: Phase, cause: Cause, site: Site) -> Diagnosis:
        module = self._replayer.paths[site.module] if site.module is not None else None
        rule = cause.rule and str(cause.rule)
        diagnosis = Diagnosis(phase, cause.text, op=site.op, module=module, hint=cause.hint, rule=rule)
        if site.line is None:
            return diagnosis
        own_line = next((line for line in site.lines if owner(line.file) is Owner.USER), site.line)
        context_start, context = context_of(site.line)
        return replace(
            diagnosis,
            file=site.line.file,
            line=site.line.number,
            source=text_of(site.line),
            cell=cell_name(site.line.file),
            context=context,
            context_start=context_start,
            mentions=() if own_line == site.line else (mention("called from", own_line),),
        )


def _story(birth: Birth, spoiled: Site | None) -> Iterator[Mention]:
    """Yield the other lines that had a part in it."""
    if birth.site.backward_line:
        yield mention("in its backward at", birth.site.backward_line)
    if spoiled and spoiled.line and spoiled.line != birth.site.line:
        yield mention(f"reached the gradient through {spoiled.op} at", spoiled.line)
    mask = birth.mask.start if birth.mask else None
    while isinstance(mask, Birth) and mask.mask:
        mask = mask.mask.start
    if isinstance(mask, Birth) and mask.site.line and mask.site.line != birth.site.line:
        yield mention("the mask was made at", mask.site.line)
