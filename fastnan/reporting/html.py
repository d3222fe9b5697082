"""Incidents as HTML."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from fastnan.diagnosis.record import Diagnosis
from fastnan.reporting.markup import CODE, LINE, MARKED, QUIET, Markup, card, element, table

if TYPE_CHECKING:
    from fastnan.incident import Incident

_ROWS_SHOWN = 10


def _number(value: float | None) -> str | None:
    return None if value is None else f"{value:.4g}"


def _source(diagnosis: Diagnosis) -> list[Markup]:
    if not diagnosis.context or diagnosis.context_start is None:
        return []
    lines = []
    for number, text in enumerate(diagnosis.context, diagnosis.context_start):
        tag, style = ("mark", MARKED) if number == diagnosis.line else ("span", LINE)
        lines.append(element(tag, f"{number:>4}  {text.expandtabs(4)}", style=style))
    return [element("pre", *lines, style=CODE)]


def diagnosis_html(diagnosis: Diagnosis) -> list[Markup]:
    """The parts of a card that show a diagnosis."""
    parts = [element("div", element("b", "Root cause: "), diagnosis.origin)] if diagnosis.origin else []
    parts += [element("div", diagnosis.headline), *_source(diagnosis), element("div", diagnosis.cause)]
    if diagnosis.operands:
        rows = (
            (
                list(operand.shape),
                operand.dtype,
                _number(operand.min),
                _number(operand.max),
                operand.nan_count,
                operand.inf_count,
            )
            for operand in diagnosis.operands
        )
        parts.append(table(("operand", "dtype", "min", "max", "NaN", "inf"), rows))
    for mention in diagnosis.mentions:
        parts.append(
            element("div", f"{mention.label} {mention.location}: ", element("code", mention.source or ""))
        )
    if diagnosis.samples:
        parts.append(element("div", element("b", "Samples: "), diagnosis.samples))
    if diagnosis.hint:
        rule = f" [{diagnosis.rule}]" if diagnosis.rule else ""
        label = element("b", f"{diagnosis.fix_label.capitalize()}: ")
        parts.append(element("div", label, diagnosis.hint + rule))
    return parts


def incident_html(incident: "Incident") -> Markup:
    """One incident in full."""
    return card(
        element("div", element("b", incident.headline)),
        *([] if incident.diagnosis is None else diagnosis_html(incident.diagnosis)),
        *(element("div", note) for note in incident.notes),
        *(element("div", line, style=QUIET) for line in incident.measurements()),
    )


def guard_html(name: str, incidents: Sequence["Incident"], total: int, warnings: Sequence["Incident"]) -> str:
    """A table of the first records, then one card for each faulty place and for an end of the fit."""
    title = f"{name}: {total or 'no'} incident{'' if total == 1 else 's'}"
    title += f", {len(warnings)} warning{'' if len(warnings) == 1 else 's'}" if warnings else ""
    parts = [element("b", title)]
    shown = [*incidents[:_ROWS_SHOWN], *warnings[:_ROWS_SHOWN]]
    if shown:
        parts.append(table(("epoch", "batch", "trigger", "action", "loss", "born at"), map(_row, shown)))
    if more := total + len(warnings) - len(shown):
        parts.append(element("div", f"and {more} more; see to_frame()", style=QUIET))
    cards: dict[object, Incident] = {}
    for one in (*warnings, *incidents):
        place = one.diagnosis and one.diagnosis.place
        if one.action in ("stop", "raise"):
            cards[None] = one
        elif one.action != "skip":
            cards.setdefault((one.trigger, place), one)
        elif place:
            cards.setdefault(place, one)
    return element("div", *parts, *map(incident_html, list(cards.values())[-_ROWS_SHOWN:]))


def _row(one: "Incident") -> Sequence[object]:
    batch, place = None if one.batch < 0 else one.batch, one.diagnosis and one.diagnosis.place
    return one.epoch, batch, one.trigger, one.action, _number(one.loss), place
