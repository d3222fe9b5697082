"""How sure a finding is: from how the bad value comes about, and from where the line runs."""

from __future__ import annotations

from fastnan_lint.analysis.queries import relations
from fastnan_lint.analysis.values.activity import Stage
from fastnan_lint.analysis.values.evidence import Chance, Evidence, Origin
from fastnan_lint.analysis.values.value import Kind, Step, Value
from fastnan_lint.findings import Confidence

LOW, MEDIUM, HIGH = Confidence
_BY_STAGE = {  # for the chances seldom, sometimes, often and surely
    Stage.SETUP: (LOW, LOW, LOW, MEDIUM),
    Stage.SCRIPT: (LOW, LOW, MEDIUM, HIGH),
    Stage.HELPER: (LOW, MEDIUM, MEDIUM, HIGH),
    Stage.METRIC: (LOW, MEDIUM, MEDIUM, HIGH),
    Stage.TRAINING: (LOW, MEDIUM, HIGH, HIGH),
}
# The author of these has thought of the edge, or writes a norm or a distance for each sample, as losses do.
_MEANT_FOR_GRADIENTS = (
    Origin.EDGE,
    Origin.RELU,
    Origin.AGREEMENT,
    Origin.ROUNDING,
    Origin.SATURATION,
    Origin.EXPECTED,
    Origin.SIGMOID,
)


_PLAIN_EDGES = (Origin.EDGE, Origin.RELU, Origin.DRAW, Origin.DRIFT, Origin.ROUNDING, Origin.AGREEMENT)


def confidence_in(evidence: Evidence | None, step: Step, *, in_gradient: bool = False) -> Confidence:
    """Rate a failure of `step`. With `in_gradient` its value is finite, and only its slope is not."""
    if evidence is None:
        return LOW
    origin, stage = evidence.origin, step.context.activity.stage
    if in_gradient and stage is not Stage.TRAINING and not _is_trained(step, origin):
        return LOW
    if origin is Origin.DRAW and not step.name.startswith("log"):
        return LOW
    if origin is Origin.WHOLE and not _matters_as_a_whole(step):
        return LOW
    if stage is Stage.SCRIPT and _is_plain_case(step, origin):
        return MEDIUM
    is_numpy = step.result.kind is Kind.ARRAY
    if is_numpy and stage is Stage.HELPER and origin.chance is Chance.SOMETIMES:  # mostly prepares data
        is_geometry = step.name == "div" and step.args[1].made_by("sqrt")
        return MEDIUM if _is_plain_case(step, origin) and not is_geometry else LOW
    confidence = _BY_STAGE[stage][origin.chance - 1]
    # A loss drives a probability to its ends where it takes the log, and seldom elsewhere.
    is_probability = origin in (Origin.SOFTMAX, Origin.SIGMOID) and not step.name.startswith("log")
    if is_probability and origin is Origin.SIGMOID and not any(x.made_by("sub") for x in step.args):
        return LOW  # it is 1 from 17 on, but 0 only below -104
    is_stray_count = origin is Origin.COUNT and not (step.name == "div" and step.args[0].made_by("sum"))
    return min(confidence, MEDIUM) if in_gradient or is_probability or is_stray_count else confidence


def _is_trained(step: Step, origin: Origin) -> bool:
    """Outside a forward pass or a loss, tell a result that evidently reaches a backward pass."""
    stage = step.context.activity.stage
    if stage is Stage.HELPER and origin in _MEANT_FOR_GRADIENTS:
        return True
    if stage is Stage.HELPER and origin is Origin.BLANK and step.args[0].made_by("abs", "add", "sum"):
        return True  # a norm that is written by hand
    origins = {value.negative.origin for value in relations.ancestry(step.args[0]) if value.negative}
    return stage in (Stage.HELPER, Stage.SCRIPT) and not origins.isdisjoint((Origin.DRIFT, Origin.LAYER))


def _is_plain_case(step: Step, origin: Origin) -> bool:
    """Tell a division by a mask's sum, or by each sample's own norm or spread."""
    if step.name != "div":
        return origin in _PLAIN_EDGES or (origin is Origin.BLANK and step.name.startswith("log"))
    return origin is Origin.LABELS or (
        origin in (Origin.BLANK, Origin.WHOLE) and relations.share_data(*step.args[:2])
    )


def _matters_as_a_whole(step: Step) -> bool:
    """A whole tensor may be one sample or one batch, and then it can be blank. A dataset cannot."""
    stage = step.context.activity.stage
    if step.name != "div":
        return stage is Stage.TRAINING and step.library == "torch"
    numerator, denominator = step.args[:2]
    if any(x.made_by("std", "var", "mean") for x in relations.ancestry(denominator, through=("sqrt",))):
        return stage is Stage.TRAINING and not numerator.made_by("sum", "mean")
    if numerator.made_by("sum", "mean", "matmul", "norm"):  # it is not the tensor itself that is scaled
        return _is_weighted_mean(numerator, denominator)
    is_peak = stage is Stage.HELPER and denominator.made_by("amax") is not None
    return (step.library == "torch" or is_peak) and relations.share_data(numerator, denominator)


def _is_weighted_mean(numerator: Value, denominator: Value) -> bool:
    """In `(x * w).sum() / w.sum()`, `w` is mostly a mask, whatever its name."""
    total, weights = numerator.made_by("sum"), denominator.made_by("sum")
    product = total and total.args[0].made_by("mul")
    return bool(product and weights and any(factor.key == weights.args[0].key for factor in product.args))
