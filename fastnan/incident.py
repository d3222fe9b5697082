"""Frozen records of what went wrong, and their text."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from fastnan.diagnosis.record import Diagnosis, printable
from fastnan.reporting.html import incident_html

Trigger = Literal[
    "loss",
    "component",
    "gradient",
    "huge_gradient",
    "buffer",
    "loss_scale",
    "refused",
    "initial_weights",
    "weights",
]
Action = Literal["skip", "stop", "raise", "rollback"]

_TRIGGER_TEXT: dict[Trigger, str] = {
    "loss": "non-finite loss",
    "component": "non-finite loss component",
    "gradient": "non-finite gradient",
    "huge_gradient": "a gradient so large that its square overflows",
    "buffer": "a buffer turned non-finite",
    "loss_scale": "the loss scale collapsed, and gradients are still non-finite",
    "refused": "torch refused a NaN before there was a loss",
    "initial_weights": "weights were already NaN at the start of the fit",
    "weights": "an optimizer step made weights non-finite",
}
_ACTION_TEXT: dict[Action, str] = {
    "skip": "skipped",
    "stop": "stopped the fit at",
    "raise": "ended the fit at",
    "rollback": "rolled back at",
}
_NAMES_SHOWN = 3


@dataclass(frozen=True)
class Damage:
    """The non-finite elements of one parameter's gradient, or of one weight or buffer."""

    name: str
    nan_count: int
    inf_count: int
    grad_norm: float | None = None

    def __str__(self) -> str:
        counts = [f"{n} {kind}" for n, kind in ((self.nan_count, "NaN"), (self.inf_count, "inf")) if n]
        return f"{self.name} ({', '.join(counts) or f'norm {self.grad_norm:.3g}'})"


@dataclass(frozen=True)
class Incident:
    """One bad batch: what was seen and what was done. It holds no tensors."""

    epoch: int  # from 0, as in fastai's table
    batch: int  # from 0, within the epoch
    trigger: Trigger
    action: Action
    loss: float | None = None  # None where no loss was computed
    components: dict[str, float] = field(default_factory=dict, hash=False)
    parameters: tuple[Damage, ...] = ()  # their gradients; their values if the trigger is about weights
    buffers: tuple[Damage, ...] = ()
    ranks: tuple[int, ...] = ()  # the ranks at fault, under DDP
    diagnosis: Diagnosis | None = None
    notes: tuple[str, ...] = ()  # why the fit ended, or why there is no diagnosis

    @property
    def headline(self) -> str:
        """The incident in one line."""
        on_ranks = f" on rank {', '.join(map(str, self.ranks))}" if self.ranks else ""
        where = f"batch {self.batch} of epoch {self.epoch}"
        return f"{_ACTION_TEXT[self.action]} {where}: {_TRIGGER_TEXT[self.trigger]}{on_ranks}"

    def measurements(self) -> list[str]:
        """What the guard saw, one fact a line."""
        lines = []
        values = [] if self.loss is None else [f"loss {self.loss:.4g}"]
        values += [f"{name} {value:.4g}" for name, value in self.components.items()]
        if values:
            lines.append(", ".join(values))
        if self.parameters:
            what = "weights" if self.trigger in ("weights", "initial_weights") else "gradients"
            lines.append(f"{what}: {list_damage(self.parameters)}")
        if self.buffers:
            lines.append(f"buffers: {list_damage(self.buffers)}")
        return list(map(printable, lines))

    def __str__(self) -> str:
        details = [] if self.diagnosis is None else [str(self.diagnosis)]
        body = "\n".join([*details, *self.measurements(), *self.notes])
        return f"{self.headline}\n{textwrap.indent(body, '  ')}".rstrip()

    def _repr_html_(self) -> str:
        return str(incident_html(self))


def list_damage(damage: Sequence[Damage]) -> str:
    """Name the first few, and count the rest."""
    more = len(damage) - _NAMES_SHOWN
    return ", ".join(map(str, damage[:_NAMES_SHOWN])) + (f" and {more} more" if more > 0 else "")


class NonFiniteError(RuntimeError):
    """Training met a non-finite value and cannot go on."""

    def __init__(
        self,
        message: str,
        incident: Incident | None = None,  # the incident that ended the fit; None outside a guarded fit
    ) -> None:
        super().__init__(message)
        self.incident = incident
