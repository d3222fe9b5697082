"""The denominators that are seen to be 0: counts, and the level, spread, length or total of a sample."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from fastnan_lint.analysis.operations.arithmetic import is_square
from fastnan_lint.analysis.operations.provenance import keeps_an_axis
from fastnan_lint.analysis.operations.spellings import words
from fastnan_lint.analysis.queries.counts import is_count, is_mask
from fastnan_lint.analysis.queries.relations import ancestry, without_zero_eps
from fastnan_lint.analysis.values.activity import Stage
from fastnan_lint.analysis.values.evidence import Origin
from fastnan_lint.analysis.values.value import Kind, Source, Step, Value

_OF_A_SAMPLE = (Origin.BLANK, Origin.WHOLE, Origin.AGREEMENT, Origin.RELU, Origin.EDGE, Origin.LABELS)
_IN_A_STATISTIC = words("sum mean norm std var ptp amax sqrt pow abs add sub mul div join")
_IN_A_SCORE = words("sum sqrt pow norm var add sub")


def denominator_vanishes(division: Step, origin: Origin) -> bool:
    numerator, denominator = division.args[0], without_zero_eps(division.args[1])
    division = replace(division, args=(numerator, denominator))
    if origin in (Origin.COUNT, Origin.LABELS):
        if size := denominator.made_by("size"):  # a mean by hand
            total = numerator.made_by("sum")
            return total is not None and total.args[0].selection == size.args[0].selection
        if _is_tally(division):
            return False
        # A score meets absent classes and constant targets, whatever its formula. In a loss it has a root.
        is_score = _is_metric(division) or (_is_training(division) and denominator.made_by("sqrt", "pow"))
        if is_count(denominator) or (is_score and denominator.made_by(*_IN_A_SCORE)):
            return True
    if origin in _OF_A_SAMPLE:
        return _is_level(denominator) or _is_overlap(division) or _is_blank_sample(division, origin)
    if origin is Origin.MASK:
        return is_mask(denominator)
    if origin in (Origin.SOFTMAX, Origin.UNDERFLOW):
        return denominator.made_by("softmax", "mean") is not None
    return origin is not Origin.WRITTEN or not denominator.made_by("join")


def vanishes_in_preparation(division: Step, origin: Origin) -> bool:
    denominator = division.args[1]
    return origin in _OF_A_SAMPLE and (
        is_count(denominator) or _scales_itself(division) or _is_level(denominator)
    )


def _is_tally(division: Step) -> bool:
    """Tell `tp / (tp + fn)` on plain numbers or on cells of a matrix, which count a whole dataset."""
    terms = [x for x in ancestry(division.args[1], through=("add",)) if not x.made_by("add")]
    are_numbers = all(x.step is None and (x.part_of or x.kind is not Kind.TENSOR) for x in terms)
    return len(terms) > 1 and are_numbers and not _is_training(division)


def _is_level(x: Value) -> bool:
    """Tell a root mean square, a mean magnitude and a peak. Signals have those, and signals fall silent."""
    if (larger := x.made_by("maximum")) is not None:  # `max(x.max(), -x.min())`
        return {side.step.name for side in larger.args if side.step} == {"amax", "neg"}
    root = x.made_by("sqrt")
    mean = (root.args[0] if root else x).made_by("mean")
    return mean is not None and (is_square(mean.args[0]) if root else bool(mean.args[0].made_by("abs")))


def _is_overlap(division: Step) -> bool:
    """Tell `(a * b).sum()` over a total of a factor: a weighted mean, a Dice score or a correlation.

    That factor is an argument, and then mostly a mask or a target, whatever its name.
    """
    totals = (value.made_by("sum") for value in ancestry(division.args[0], through=("mul",)))
    products = (total.args[0].made_by("mul") for total in totals if total)
    factors = {factor.key for product in products if product for factor in product.args}
    measured = ancestry(division.args[1], through=_IN_A_SCORE | {"mul"})
    return any(x.key in factors and (x.given or _is_centred(x)) for x in measured)


def _is_centred(x: Value) -> bool:
    gap = x.made_by("sub")
    return gap is not None and gap.args[0].given and gap.args[1].made_by("mean") is not None


def _is_blank_sample(division: Step, origin: Origin) -> bool:
    """Tell a division by the spread, level, length or total of what may be constant, blank or silent."""
    denominator = division.args[1]
    if denominator.step is None:  # one of several things that methods keep on `self`
        return origin is Origin.BLANK
    factors = ancestry(denominator, through=("mul", "prod", "sqrt", "join", "div"))
    return any(
        _BY_STATISTIC[factor.step.name](division, factor.step, factor.zero.origin)
        for factor in factors
        if factor.step is not None and factor.zero is not None and factor.step.name in _BY_STATISTIC
    )


def _by_spread(division: Step, spread: Step, origin: Origin) -> bool:
    """A sample or a channel can be constant. A whole tensor can if it is a batch, but not if a dataset."""
    if origin is not Origin.WHOLE and keeps_an_axis(spread):
        return True
    is_batch = _is_training(division) or (origin is Origin.LABELS and spread.library == "torch")
    return is_batch and not division.args[0].made_by("sum", "mean")


def _by_range(division: Step, gap: Step, origin: Origin) -> bool:
    """The range of a whole tensor counts if that is an argument. What a function loads is a dataset."""
    top = gap.args[0].made_by("amax")
    is_dataset = top and not (keeps_an_axis(top) or _is_input(top) or _is_training(division))
    return origin is not Origin.WHOLE and not is_dataset and not gap.args[0].made_by("add", "mul")


def _by_peak(division: Step, peak: Step, origin: Origin) -> bool:
    """A clip can be silent and an image blank, but a cloud of points has a size."""
    x = peak.args[0]
    is_extent = x.made_by("sqrt", "norm") or ((size := x.made_by("abs")) and size.args[0].made_by("sub"))
    is_a_sample = origin is not Origin.WHOLE or division.context.activity.stage is not Stage.SCRIPT
    return is_a_sample and not is_extent and _scales_itself(division)


def _by_norm(division: Step, norm: Step, origin: Origin) -> bool:
    """A padded row has no length. NumPy's norms are mostly of geometry, whose points are apart."""
    if division.result.kind is Kind.ARRAY and (origin is Origin.WHOLE or not _is_input(norm)):
        return False
    if origin is Origin.WHOLE and norm.args[0].made_by("matmul", "sub"):
        return False
    product = division.args[1].made_by("mul", "prod")
    is_cosine = product is not None and all(x.made_by("norm") for x in product.args if x.is_array)
    return is_cosine or _scales_itself(division)


def _by_total(division: Step, total: Step, origin: Origin) -> bool:
    """A row of data can be empty, and a signal in a loss can have no energy."""
    x = total.args[0]
    if origin is Origin.RELU and _is_training(division):
        return True
    if origin is Origin.WHOLE:
        return (
            total.name == "sum" and total.library == "torch" and _is_input(total) and _scales_itself(division)
        )
    if x.made_by("abs", "pow", "relu", "sum"):
        return _is_training(division) or _is_metric(division)
    return total.name == "sum" and (x.step is None or x.made_by("join") is not None)


_BY_STATISTIC: dict[str, Callable[[Step, Step, Origin], bool]] = {
    **dict.fromkeys(["std", "var", "ptp"], _by_spread),
    **dict.fromkeys(["sum", "mean", "add"], _by_total),
    **dict.fromkeys(
        ["relu", "clamp", "abs", "sin"], lambda division, edge, origin: origin is not Origin.WHOLE
    ),
    "sub": _by_range,
    "amax": _by_peak,
    "norm": _by_norm,
}


def _scales_itself(division: Step) -> bool:
    """Tell `x / x.norm()`, and `(x - mean) / x.std()`."""
    scaled = {value.key for value in ancestry(division.args[0], through=("sub", "mul"))}
    measured = ancestry(division.args[1], through=_IN_A_STATISTIC)
    data = (value for value in measured if value.source is not Source.FIXED or value.guessed)
    return any(value.key in scaled or value.part_of in scaled for value in data)


def _is_input(statistic: Step) -> bool:
    x = statistic.args[0]
    is_unchanged = x.step is None or x.made_by("join") is not None
    return is_unchanged and (x.given or statistic.context.activity.stage is Stage.SCRIPT)


def _is_metric(step: Step) -> bool:
    return step.context.activity.stage is Stage.METRIC


def _is_training(step: Step) -> bool:
    return step.context.activity.stage is Stage.TRAINING
