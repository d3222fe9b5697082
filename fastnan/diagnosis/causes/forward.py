"""Why an operator returned a non-finite value. Each rule returns None unless the operands bear it out."""

import math
from typing import Any

import torch
from fastnan_lint.catalogue import Code

from fastnan.diagnosis.causes.evidence import Cause, Evidence, Rule, count
from fastnan.diagnosis.replay.operators import FILLS, SELECTIONS, SOFTMAXES, UNINITIALISED, names
from fastnan.tensors.values import dtype_name, floats, is_finite, magnitude, real

# By operator: the position of the argument, and the value at which its logarithm is taken of zero.
_LOGS = {"log": (0, 0), "log2": (0, 0), "log10": (0, 0), "log1p": (0, -1), "xlogy": (1, 0)}
_DIVISORS = {"div": 1, "floor_divide": 1, "remainder": 1, "fmod": 1, "reciprocal": 0, "addcdiv": 2}
_DOMAINS = {
    "acos": (-1, 1),
    "asin": (-1, 1),
    "atanh": (-1, 1),
    "erfinv": (-1, 1),
    "logit": (0, 1),
    "acosh": (1, math.inf),
}
SPREADS = names("std var std_mean var_mean")
_EXPONENTIALS = names("exp exp2 expm1 sinh cosh")
CLAMP_INSIDE = "clamp the input just inside the domain, as in x.clamp(-1 + 1e-6, 1 - 1e-6)"
ROOT_HINT = "add eps inside the root, as in (x + 1e-6).sqrt()"
MASKED_ROW_HINT = "keep one position of every row unmasked, or mask with torch.finfo(x.dtype).min, not -inf"


def log_of_zero_or_negative(evidence: Evidence) -> Cause | None:
    if evidence.op not in _LOGS:
        return None
    position, edge = _LOGS[evidence.op]
    values = evidence.at(position)
    if (below := values < edge).any():
        text = f"log of a negative number: its input was below {edge} in {evidence.share(below)}"
        hint = "find out why the input is negative; if that is only rounding, use x.clamp(min=1e-6).log()"
        return Cause(f"{text}, down to {values.min():.3g}", hint, Code.UNGUARDED_LOG)
    if not (zero := values == edge).any():
        return None
    text = f"log of zero: its input was exactly {edge} in {evidence.share(zero)}"
    if _holds_probabilities(evidence.call.args[position]):
        hint = "if these probabilities come from softmax, use log_softmax; otherwise clamp them above 0"
        return Cause(text, hint, Code.LOG_OF_SOFTMAX)
    return Cause(text, "keep the input positive, as in x.clamp(min=1e-6).log()", Code.UNGUARDED_LOG)


def _holds_probabilities(argument: Any) -> bool:
    values = floats(argument)
    if values is None or values.ndim < 2 or values.is_complex() or not values.frac().any():
        return False
    sums = (values.float().sum(axis) for axis in (1, -1))
    return any(bool(((total - 1).abs() < 1e-2).all()) for total in sums)


def division_by_zero(evidence: Evidence) -> Cause | None:
    if evidence.op not in _DIVISORS or not (zero := evidence.at(_DIVISORS[evidence.op]) == 0).any():
        return None
    if evidence.op == "div" and (evidence.at(0)[zero] == 0).all():
        text = f"0/0: numerator and denominator were both exactly 0 in {evidence.share(zero)}"
    else:
        text = f"division by zero, x/0: the denominator was exactly 0 in {evidence.share(zero)}"
    if evidence.output.dtype is torch.float16:
        hint = "divide in float32, or use an eps of at least 1e-4"
        return Cause(f"{text}; in float16 an eps below 3e-8 is 0 too", hint, Code.VANISHING_EPS)
    hint = "keep the denominator away from 0, as in x / d.clamp(min=1e-6), or clamp(min=1) for a count"
    return Cause(text, hint, Code.UNGUARDED_DIVISION)


def bad_root_or_power(evidence: Evidence) -> Cause | None:
    if evidence.op not in ("sqrt", "rsqrt", "pow"):
        return None
    base, is_power = evidence.at(0), evidence.op == "pow"
    rule = Code.UNGUARDED_POWER if is_power else Code.UNGUARDED_SQRT
    negative = (base < 0) & (evidence.at(1).frac() != 0 if is_power else True)
    if negative.any():
        what = "a fractional power" if is_power else "the root"
        text = f"outside the domain: {what} of a negative number in {evidence.share(negative)}"
        hint = "find out why the input is negative; if that is only rounding, use x.clamp(min=1e-6)"
        return Cause(f"{text}, down to {base.min():.3g}", hint, rule)
    if (zero := base == 0).any():
        text = f"division by zero: a negative power of an input that was exactly 0 in {evidence.share(zero)}"
        return Cause(text, "add eps to the input first, as in (x + 1e-6).rsqrt()", rule)
    return None


def outside_domain(evidence: Evidence) -> Cause | None:
    if evidence.op in ("lgamma", "digamma") and (pole := evidence.at(0) <= 0).any():
        text = f"outside the domain: its input was 0 or a negative whole number in {evidence.share(pole)}"
        return Cause(text, "keep the input positive, as in x.clamp(min=1e-6)")
    if evidence.op not in _DOMAINS:
        return None
    (low, high), values = _DOMAINS[evidence.op], evidence.at(0)
    excess = torch.maximum(low - values, values - high)
    where = "outside" if excess.max() > 0 else "at the edge of"
    text = f"{where} the domain [{low}, {high}] in {evidence.share(excess >= 0)}"
    hint = CLAMP_INSIDE if low == -1 else f"clamp the input just inside [{low}, {high}]"
    return Cause(
        f"its input was {text}, reaching {values[excess.argmax()]:.8g}", hint, Code.INVERSE_TRIG_DOMAIN
    )


def zero_times_inf(evidence: Evidence) -> Cause | None:
    if evidence.op != "mul":
        return None
    left, right = evidence.at(0), evidence.at(1)
    if not (met := ((left == 0) & right.isinf()) | (left.isinf() & (right == 0))).any():
        return None
    text = f"0 times inf is NaN, in {evidence.share(met)}: multiplying by zero does not remove an infinity"
    hint = "replace the infinities before multiplying, as in p * logp.masked_fill(mask, 0)"
    return Cause(text, hint, Code.INF_TIMES_MASK)


def inf_against_inf(evidence: Evidence) -> Cause | None:
    if evidence.op not in ("add", "sub", "rsub", "div"):
        return None
    if not (met := evidence.at(0).isinf() & evidence.at(1).isinf()).any():
        return None
    text = f"{'inf / inf' if evidence.op == 'div' else 'inf - inf'} is NaN, in {evidence.share(met)}"
    return Cause(
        text, "mask with a finite number such as torch.finfo(x.dtype).min, or leave these elements out"
    )


def fully_masked_row(evidence: Evidence) -> Cause | None:
    if not evidence.from_mask or not (evidence.op in SOFTMAXES or "attention" in evidence.op):
        return None
    text = "a fully masked softmax row: every score in it was -inf, so its weights are 0/0"
    return Cause(f"{text}, in {count(evidence.elements)}", MASKED_ROW_HINT, Code.MASKED_SOFTMAX)


def mask_let_out(evidence: Evidence) -> Cause | None:
    if not evidence.from_mask:
        return None
    if evidence.op.startswith("nll_loss") or evidence.op in ("gather", "index"):
        text = (
            "it picked a masked entry, which is infinite: the target or index is one that the mask rules out"
        )
        return Cause(text, "make the mask and the targets agree, or ignore these targets")
    if evidence.op in SELECTIONS:
        text = f"a fully masked row: only infinities were left to choose from in {count(evidence.elements)}"
        return Cause(text, MASKED_ROW_HINT, Code.MASKED_SOFTMAX)
    text = "it computed with a mask's infinities, which only softmax, max and the like leave out"
    return Cause(text, "select the unmasked elements first, or set the masked ones to 0", Code.INF_TIMES_MASK)


def every_target_ignored(evidence: Evidence) -> Cause | None:
    if not evidence.op.startswith("nll_loss") or "forward" not in evidence.op:
        return None
    target, ignored = evidence.call.argument("target"), evidence.call.argument("ignore_index")
    hint = 'use reduction="sum" and divide by the number of real targets, clamped to at least 1'
    if not target.numel():
        return Cause("empty reduction: there were no targets, so the mean is 0/0", hint, Code.EMPTY_MEAN)
    if (target == ignored).all():
        return Cause(f"every target was ignored (ignore_index is {ignored}), so the mean is 0/0", hint)
    weight = evidence.call.argument("weight")
    if weight is not None and weight[target[target != ignored]].sum() == 0:
        return Cause("every target was ignored or had a class weight of 0, so the mean is 0/0", hint)
    return None


def empty_reduction(evidence: Evidence) -> Cause | None:
    operands = evidence.call.operands
    if not operands or operands[0].numel() or "batch_norm" in evidence.op:
        return None
    text = f"empty reduction: its input had shape {tuple(operands[0].shape)}, and a mean of nothing is 0/0"
    return Cause(
        text, "skip the term when nothing is selected, or use x.sum() / max(x.numel(), 1)", Code.EMPTY_MEAN
    )


def spread_of_one(evidence: Evidence) -> Cause | None:
    if evidence.op not in SPREADS or evidence.call.operands[0].numel() != evidence.output.numel():
        return None
    text = "the spread of a single value: dividing by n - 1 gives 0/0, which no eps added afterwards repairs"
    return Cause(
        text, "pass correction=0, or skip this when there are fewer than two values", Code.STD_OF_ONE
    )


def nothing_to_normalise(evidence: Evidence) -> Cause | None:
    if evidence.op == "weight_norm_interface" and (evidence.call.outputs[1] == 0).any():
        return Cause(
            "0/0: a weight's direction was all zeros, and so was its norm", "initialise it away from 0"
        )
    if evidence.op.endswith("_norm") and evidence.call.argument("eps") == 0:
        text = "0/0: with eps=0, values that are all equal have no spread to divide by"
        return Cause(text, "give the layer a positive eps", Code.UNGUARDED_DIVISION)
    return None


def impossible_alignment(evidence: Evidence) -> Cause | None:
    if "ctc_loss" not in evidence.op or not evidence.output[evidence.elements].isinf().all():
        return None
    text = "no alignment exists: a target, with a blank between repeated labels, is longer than its input"
    return Cause(text, "drop such samples, downsample the input less, or pass zero_infinity=True")


def degenerate_matrix(evidence: Evidence) -> Cause | None:
    if not evidence.call.operator.is_decomposition:
        return None
    text = "degenerate decomposition: the matrix is singular, or not positive definite"
    return Cause(text, "add a small multiple of the identity, as in a + 1e-6 * torch.eye(n), or use float64")


def uninitialised_memory(evidence: Evidence) -> Cause | None:
    if evidence.op not in UNINITIALISED:
        return None
    return Cause("uninitialised memory was read before it was written", "use torch.zeros, not torch.empty")


def given_by_python(evidence: Evidence) -> Cause | None:
    given = [value for value in evidence.call.args if isinstance(value, float) and not math.isfinite(value)]
    if evidence.op == "lift_fresh":
        text = f"the data was already non-finite in {count(evidence.elements)} when it became a tensor"
        return Cause(text, "check the Python or NumPy code that computes it")
    if given and (evidence.op in FILLS or evidence.call.operator.is_pointwise):
        return Cause(f"it was given the Python number {given[0]}", "check the code that supplies this number")
    return None


def overflow(evidence: Evidence) -> Cause | None:
    dtype = real(evidence.output).dtype
    limit, needed = torch.finfo(dtype).max, _size_in_float64(evidence)
    largest = max(map(magnitude, evidence.call.operands), default=0.0)
    has_inf = bool(evidence.output[evidence.elements].isinf().any())
    if not has_inf and needed is not None and largest * largest < limit:
        text = f"{dtype_name(dtype)} is too coarse in {count(evidence.elements)}: float64 would do"
        return Cause(text, "run this step in a wider dtype, or rescale its input")
    if needed is None and not (has_inf and (largest > 1 or evidence.op in _DIVISORS)):
        return None
    text = (
        f"overflow of {dtype_name(dtype)}, whose largest value is {limit:.5g}, in {count(evidence.elements)}"
    )
    text += f": the result reaches {needed:.3g}" if needed and needed > limit else ""
    text += f", from operands as large as {largest:.3g}"
    if dtype is torch.float16:
        if needed is not None and needed <= torch.finfo(torch.float32).max:
            hint = "run this step in float32 or bfloat16, or scale its input down"
            return Cause(f"{text}; float32 would have held it", hint, Code.FLOAT16_OVERFLOW, is_overflow=True)
        text += "; float32 would not have held it either"
    if evidence.op in _EXPONENTIALS:
        hint = "clamp the exponent, or stay in log space with logsumexp, softplus or log_softmax"
        return Cause(text, hint, Code.UNSTABLE_EXP, is_overflow=True)
    if evidence.op in _DIVISORS:
        hint = "the denominator is almost 0: keep it away, as in x / d.clamp(min=1e-6)"
        return Cause(text, hint, Code.UNGUARDED_DIVISION, is_overflow=True)
    return Cause(text, "normalise or clamp the values before this step", is_overflow=True)


def _size_in_float64(evidence: Evidence) -> float | None:
    """Return how large the elements are when computed in float64, or None if that fails too."""

    def widened(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            wide = torch.complex128 if value.is_complex() else torch.float64
            return value.cpu().to(wide) if floats(value) is not None else value.cpu()
        if isinstance(value, torch.device):
            return torch.device("cpu")
        return torch.float64 if isinstance(value, torch.dtype) and value.is_floating_point else value

    outputs = evidence.call.run_again(widened) or []
    for original, wide in zip(evidence.call.outputs, map(floats, outputs), strict=False):
        if original is evidence.output and wide is not None and wide.shape == evidence.elements.shape:
            values = wide[evidence.elements.cpu()]
            return magnitude(values) if is_finite(values) else None
    return None


RULES: tuple[Rule, ...] = (
    uninitialised_memory,
    zero_times_inf,
    inf_against_inf,
    fully_masked_row,
    mask_let_out,
    given_by_python,
    log_of_zero_or_negative,
    division_by_zero,
    bad_root_or_power,
    outside_domain,
    every_target_ignored,
    empty_reduction,
    spread_of_one,
    nothing_to_normalise,
    impossible_alignment,
    degenerate_matrix,
    overflow,
)
