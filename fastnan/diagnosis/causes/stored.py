"""Causes that lie in the data or the weights, not in the code."""

from collections.abc import Iterable
from dataclasses import replace

from fastnan.diagnosis.causes.evidence import UNKNOWN, Cause
from fastnan.diagnosis.layout import Layout
from fastnan.diagnosis.operands import summarise
from fastnan.diagnosis.record import brief
from fastnan.diagnosis.rows import Rows, marked
from fastnan.diagnosis.tracing.origins import Stored
from fastnan.tensors.values import is_finite, magnitude, non_finite, real

# Sizes that no sane weight or input has, and smaller ones that are suspect once something has overflowed.
_ABSURD, _SUSPECT = 1e6, 1e3
_OUTLIER_RATIO = 100
_DIVERGED_HINT = "lower the learning rate or clip gradients, and go back to weights from before they diverged"
HUGE_DATA_HINT = "normalise or clip the data, and look for a sentinel value or a wrong unit"
_HINTS = {
    "batch": "fill or drop the missing values, and check the preprocessing, such as dividing by a zero std",
    "parameter": "check the initialisation, or reload sound weights and lower the learning rate",
    "buffer": "an earlier batch spoiled it: reset it, or reload a sound checkpoint",
    "attribute": "an earlier batch spoiled it: reset this state",
    "unknown": "check the tensors that this line takes from outside the model and the batch",
}


def already_bad(stored: Stored, what: str) -> Cause:
    """Explain a tensor that was non-finite, or huge, before the step began."""
    if is_finite(stored.values):
        return _too_large(stored, what)
    subject = f"the {what} {stored.name}" if stored.name else "a tensor from outside the model and the batch"
    text = (
        f"{subject} already held {summarise(stored.values).damage} among its {stored.values.numel()} elements"
    )
    if stored.holder == "batch" and stored.values.ndim == 2 and stored.values.shape[1] > 1:
        text += f", at index {brief(marked(non_finite(stored.values).T))} of its last axis"
    if what == "target":
        return Cause(
            text, "drop these rows, or select the known targets by indexing: NaN times 0 is still NaN"
        )
    return Cause(text, _HINTS[stored.holder])


def _too_large(stored: Stored, what: str) -> Cause:
    size = magnitude(stored.values)
    if stored.holder == "batch":
        return Cause(f"the {what} {stored.name} is absurdly large, up to {size:.3g}", HUGE_DATA_HINT)
    return Cause(f"the weights have diverged: {stored.name} reaches {size:.3g}", _DIVERGED_HINT)


def outlying_rows(stored: Stored, layout: Layout) -> Rows:
    """List the rows of one of the batch's tensors that are far larger than the typical row."""
    rows = layout.by_row(stored.values, stored.path)
    if rows is None or not rows.numel():
        return ()
    sizes = real(rows).abs().nan_to_num(0.0, 0.0).reshape(len(rows), -1).amax(1).float()
    return marked(sizes > _OUTLIER_RATIO * sizes.median().clamp(min=1))


def with_huge_values(cause: Cause, tensors: Iterable[Stored], layout: Layout) -> Cause:
    """Add to a cause that the weights have diverged or the data is huge, where that is so."""
    threshold = _SUSPECT if cause.is_overflow else _ABSURD
    # Large negative constants in the batch are masks.
    sizes = [
        (magnitude(s.values), s) for s in tensors if s.holder in ("batch", "parameter") and not _is_mask(s)
    ]
    for size, stored in sorted(sizes, key=lambda pair: -pair[0]):
        if size >= _ABSURD or (size >= threshold and (stored.module or outlying_rows(stored, layout))):
            root = _too_large(stored, layout.side(stored.path))
            if cause is UNKNOWN:
                return replace(root, text=f"it returned non-finite values; {root.text}")
            hint = root.hint if cause.hint is None else f"{root.hint}; otherwise {cause.hint}"
            return replace(cause, text=f"{cause.text}; {root.text}", hint=hint)
    return cause


def _is_mask(stored: Stored) -> bool:
    values = stored.values
    if values.is_complex() or not values.numel() or values.amax() != 0:
        return False
    return bool(((values == 0) | (values == values.amin())).all())
