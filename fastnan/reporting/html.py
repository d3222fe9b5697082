"""Incidents as HTML. Text enters only through `_element`, which escapes it."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import TYPE_CHECKING

from fastnan.diagnosis.record import Diagnosis, printable

if TYPE_CHECKING:
    from fastnan.incident import Incident

_ROWS_SHOWN = 10
# Inline, since notebooks strip style sheets. Translucent, to suit light and dark themes alike.
_CARD = "border-left:4px solid #d9534f;background:rgba(128,128,128,.07);padding:.6em 1em;margin:.5em 0"
_CODE = "margin:.5em 0;padding:.4em 0;overflow-x:auto;font-size:.9em;background:rgba(128,128,128,.1)"
_LINE = "display:block;padding:0 .6em;white-space:pre"
_MARKED = f"{_LINE};background:rgba(217,83,79,.25);color:inherit;font-weight:bold"
_CELL = "text-align:left;padding:.15em 1.2em .15em 0;border:none;background:none"
_TABLE = "border-collapse:collapse;margin:.5em 0;width:auto;font-size:.9em"
_QUIET = "opacity:.7;font-size:.9em"
# Jupyter would typeset whatever lies between two dollar signs.
_NO_MATHJAX = "tex2jax_ignore mathjax_ignore"


class _Markup(str):
    """Text that is already HTML."""


def _element(tag: str, *children: object, style: str = "", classes: str = "") -> _Markup:
    inner = "".join(
        child if isinstance(child, _Markup) else escape(printable(str(child))) for child in children
    )
    attributes = "".join(
        f' {name}="{value}"' for name, value in (("class", classes), ("style", style)) if value
    )
    return _Markup(f"<{tag}{attributes}>{inner}</{tag}>")


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> _Markup:
    def line(tag: str, cells: Sequence[object]) -> _Markup:
        return _element("tr", *(_element(tag, "" if cell is None else cell, style=_CELL) for cell in cells))

    body = _element("tbody", *(line("td", row) for row in rows))
    return _element("table", _element("thead", line("th", header)), body, style=_TABLE)


def _number(value: float | None) -> str | None:
    return None if value is None else f"{value:.4g}"


def _source(diagnosis: Diagnosis) -> list[_Markup]:
    if not diagnosis.context or diagnosis.context_start is None:
        return []
    lines = []
    for number, text in enumerate(diagnosis.context, diagnosis.context_start):
        tag, style = ("mark", _MARKED) if number == diagnosis.line else ("span", _LINE)
        lines.append(_element(tag, f"{number:>4}  {text.expandtabs(4)}", style=style))
    return [_element("pre", *lines, style=_CODE)]


def _diagnosis(diagnosis: Diagnosis) -> list[_Markup]:
    parts = [_element("div", diagnosis.headline), *_source(diagnosis), _element("div", diagnosis.cause)]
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
        parts.append(_table(("operand", "dtype", "min", "max", "NaN", "inf"), rows))
    for mention in diagnosis.mentions:
        parts.append(
            _element("div", f"{mention.label} {mention.location}: ", _element("code", mention.source or ""))
        )
    if diagnosis.samples:
        parts.append(_element("div", _element("b", "Samples: "), diagnosis.samples))
    if diagnosis.hint:
        rule = f" [{diagnosis.rule}]" if diagnosis.rule else ""
        parts.append(_element("div", _element("b", "Fix: "), diagnosis.hint + rule))
    return parts


def incident_html(incident: "Incident") -> _Markup:
    """One incident in full."""
    return _element(
        "div",
        _element("div", _element("b", incident.headline)),
        *([] if incident.diagnosis is None else _diagnosis(incident.diagnosis)),
        *(_element("div", note) for note in incident.notes),
        *(_element("div", line, style=_QUIET) for line in incident.measurements()),
        style=_CARD,
        classes=_NO_MATHJAX,
    )


def guard_html(incidents: Sequence["Incident"], total: int) -> str:
    """A table of the first incidents, then one card for each faulty place and for an end of the fit."""
    title = _element("b", f"NanGuard: {total or 'no'} incident{'' if total == 1 else 's'}")
    if not incidents:
        return _element("div", title)
    rows = (
        (
            one.epoch,
            one.batch,
            one.trigger,
            one.action,
            _number(one.loss),
            one.diagnosis and one.diagnosis.place,
        )
        for one in incidents[:_ROWS_SHOWN]
    )
    parts = [title, _table(("epoch", "batch", "trigger", "action", "loss", "born at"), rows)]
    if total > _ROWS_SHOWN:
        parts.append(_element("div", f"and {total - _ROWS_SHOWN} more; see to_frame()", style=_QUIET))
    cards: dict[str | None, Incident] = {}
    for incident in incidents:
        if incident.action in ("stop", "raise"):
            cards[None] = incident
        elif incident.diagnosis is not None:
            cards.setdefault(incident.diagnosis.place, incident)
    return _element("div", *parts, *map(incident_html, list(cards.values())[-_ROWS_SHOWN:]))
