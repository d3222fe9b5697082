"""How sure a finding is: from how the bad value comes about, and from where the line runs."""

from __future__ import annotations

from fastnan_lint.analysis.operations.spellings import words
from fastnan_lint.analysis.queries import relations
from fastnan_lint.analysis.values.activity import Stage
from fastnan_lint.analysis.values.evidence import Chance, Evidence, Origin
from fastnan_lint.analysis.values.value import Kind, Source, Step, Value
from fastnan_lint.findings import Confidence

LOW, MEDIUM, HIGH = Confidence
_BY_STAGE = {  # for the chances seldom, sometimes, often and surely
    Stage.SETUP: (LOW, LOW, LOW, MEDIUM),
    Stage.SCRIPT: (LOW, LOW, MEDIUM, HIGH),
    Stage.HELPER: (LOW, MEDIUM, MEDIUM, HIGH),
    Stage.METRIC: (LOW, MEDIUM, MEDIUM, HIGH),
    Stage.TRAINING: (LOW, MEDIUM, HIGH, HIGH),
}
_PLAIN_EDGES = (Origin.EDGE, Origin.RELU, Origin.DRAW, Origin.DRIFT, Origin.ROUNDING, Origin.AGREEMENT)
_STATISTICS = (Origin.BLANK, Origin.WHOLE, Origin.AGREEMENT, Origin.RELU, Origin.EDGE)
_IN_A_STATISTIC = words("sum mean norm std var ptp amax sqrt pow abs add sub mul join")


def confidence_in(evidence: Evidence | None, step: Step, *, in_gradient: bool = False) -> Confidence:
    """Rate a failure of `step`. With `in_gradient` its value is finite, and only its slope is not."""
    if evidence is None or (in_gradient and not _reaches_backward(step, evidence.origin)):
        return LOW
    origin, stage = evidence.origin, step.context.activity.stage
    if not _matters_to(step, origin):
        return LOW
    # NumPy code in a helper mostly prepares data, as the top of a script does.
    is_preparation = stage is Stage.SCRIPT or (stage is Stage.HELPER and step.result.kind is Kind.ARRAY)
    if is_preparation and origin.chance is Chance.SOMETIMES:
        return MEDIUM if _is_plain_case(step, origin) else LOW
    confidence = _BY_STAGE[stage][origin.chance - 1]
    return confidence if not in_gradient and _is_textbook_case(step, origin) else min(confidence, MEDIUM)


def _reaches_backward(step: Step, origin: Origin) -> bool:
    """Tell a result that evidently reaches a backward pass, or whose author has had its edge in mind."""
    stage, x = step.context.activity.stage, step.args[0]
    if stage in (Stage.TRAINING, Stage.METRIC, Stage.SETUP):
        return stage is Stage.TRAINING
    at_edge = x.made_by("clamp", "maximum", "relu", "abs", "tanh", "sub") or origin in (
        Origin.EXPECTED,
        Origin.ROUNDING,
    )
    if stage is Stage.HELPER and at_edge:
        return True
    origins = {value.negative.origin for value in relations.ancestry(x) if value.negative}
    return not origins.isdisjoint((Origin.DRIFT, Origin.LAYER))


def _matters_to(step: Step, origin: Origin) -> bool:
    """Tell whether this operation, as opposed to others, is seen to fail on such a value."""
    is_log = step.name.startswith("log")
    if origin is Origin.SIGMOID:  # it is 1 from 17 on, but 0 only below -104
        return is_log or any(x.made_by("sub") for x in step.args)
    if origin in (Origin.DRAW, Origin.EYE):
        return is_log
    if is_log and origin is Origin.BLANK and step.result.kind is Kind.ARRAY:
        return _is_log_of_a_total(step)
    if step.name == "div" and origin in _STATISTICS:
        return _divides_by_what_vanishes(step, origin)
    return origin is not Origin.WHOLE or (
        step.context.activity.stage is Stage.TRAINING and step.library == "torch"
    )


def _divides_by_what_vanishes(step: Step, origin: Origin) -> bool:
    """What is scaled by its own statistic can be blank. Other lengths are mostly known not to be 0."""
    numerator, denominator = step.args[:2]
    stage = step.context.activity.stage
    if _is_weighted_mean(step):
        return True
    if origin is Origin.WHOLE:  # it may be one sample or one batch, but as well a dataset or a kernel
        if any(x.made_by("std", "var", "mean") for x in relations.ancestry(denominator, through=("sqrt",))):
            is_spread = denominator.made_by("mean") is None
            return stage is Stage.TRAINING and is_spread and not numerator.made_by("sum", "mean")
        is_peak = stage is Stage.HELPER and denominator.made_by("amax") is not None
        is_input = step.library == "torch" and numerator.made_by("relu", "abs", "join") is numerator.step
        return (is_input or is_peak) and _scales_itself(step)
    if stage in (Stage.TRAINING, Stage.METRIC) and origin in (Origin.BLANK, Origin.RELU):
        return True
    factors = relations.ancestry(denominator, through=("mul",))
    if any(factor.made_by("relu", "clamp", "abs", "sin", "std", "sub") for factor in factors):
        return True
    total = denominator.made_by("sum")
    is_row_sum = total is not None and not total.args[0].made_by("pow", "mul")
    return is_row_sum or numerator.source is Source.FIXED or _scales_itself(step)


def _scales_itself(division: Step) -> bool:
    """Tell `x / x.norm()`, and `(x - mean) / x.std()`."""
    scaled = {value.key for value in relations.ancestry(division.args[0], through=("sub", "mul"))}
    measured = relations.ancestry(division.args[1], through=_IN_A_STATISTIC)
    data = (value for value in measured if value.source is not Source.FIXED or value.guessed)
    return any(value.key in scaled or value.part_of in scaled for value in data)


def _is_weighted_mean(division: Step) -> bool:
    """In `(x * w).sum() / w.sum()`, `w` is mostly a mask, whatever its name."""
    total, weights = (value.made_by("sum") for value in division.args[:2])
    product = total and total.args[0].made_by("mul")
    return bool(product and weights and any(factor.key == weights.args[0].key for factor in product.args))


def _is_plain_case(step: Step, origin: Origin) -> bool:
    """Tell an operand at an evident edge, and a division by a mask's sum or by a tensor's own statistic."""
    if step.name != "div":
        return origin in _PLAIN_EDGES or (origin is Origin.BLANK and _is_log_of_a_total(step))
    is_geometry = step.result.kind is Kind.ARRAY and step.args[1].made_by("sqrt") is not None
    return origin is Origin.LABELS or (origin in _STATISTICS and _scales_itself(step) and not is_geometry)


def _is_log_of_a_total(step: Step) -> bool:
    return step.name.startswith("log") and not step.args[0].made_by("abs", "div", "mean")


def _is_textbook_case(step: Step, origin: Origin) -> bool:
    """Tell the forms of a likely fault in which it is known to end training runs."""
    if origin in (Origin.SOFTMAX, Origin.SIGMOID):
        return step.name.startswith("log") and _is_whole_probability(step.args[0], origin)
    return origin.chance is Chance.SURELY or origin is Origin.LAYER


def _is_whole_probability(x: Value, origin: Origin) -> bool:
    """One that was picked out is mostly the likeliest, and logits over a temperature are mostly cosines."""
    if origin is Origin.SIGMOID:
        return x.made_by("sigmoid", "sub", "add", "neg") is not None
    softmax = x.made_by("softmax")
    return softmax is not None and not softmax.args[0].made_by("div") and not x.part_of
