"""Why an operator with a sound result has no finite gradient. The evidence is its forward call."""

import torch
from fastnan_lint.catalogue import Code

from fastnan.diagnosis.causes.evidence import Cause, Evidence, Rule, count, numbers
from fastnan.diagnosis.causes.forward import CLAMP_INSIDE, MASKED_ROW_HINT, ROOT_HINT, SPREADS
from fastnan.diagnosis.replay.operators import names

_NORMS = names("linalg_vector_norm norm cdist_forward pdist_forward euclidean_dist dist hypot")


def root_of_zero(evidence: Evidence) -> Cause | None:
    if evidence.op not in ("sqrt", "pow") or not (zero := evidence.at(0) == 0).any():
        return None
    text = f"its input was exactly 0 in {evidence.share(zero)}, where the slope is infinite"
    if evidence.op == "sqrt":
        return Cause(text, ROOT_HINT, Code.UNGUARDED_SQRT)
    exponent = evidence.at(1)[zero]
    if not (exponent.frac() != 0).any():
        return None
    if (exponent > 1).all():
        text = (
            f"its input was exactly 0 in {evidence.share(zero)}, where a higher derivative has infinite slope"
        )
    return Cause(text, "add eps to the base, as in (x + 1e-6).pow(p)", Code.UNGUARDED_POWER)


def exponent_of_negative_base(evidence: Evidence) -> Cause | None:
    if evidence.op != "pow" or not isinstance(evidence.call.args[1], torch.Tensor):
        return None
    if not (negative := evidence.at(0) < 0).any():
        return None
    text = f"the exponent's gradient takes the log of a negative base, in {evidence.share(negative)}"
    return Cause(text, "keep the base positive, as in x.clamp(min=1e-6).pow(p)", Code.UNGUARDED_POWER)


def edge_of_domain(evidence: Evidence) -> Cause | None:
    if evidence.op not in ("acos", "asin", "acosh") or not (edge := evidence.at(0).abs() == 1).any():
        return None
    text = f"its input was exactly 1 or -1 in {evidence.share(edge)}, where the slope is infinite"
    hint = "clamp the input to at least 1 + 1e-6" if evidence.op == "acosh" else CLAMP_INSIDE
    return Cause(text, hint, Code.INVERSE_TRIG_DOMAIN)


def zero_probability(evidence: Evidence) -> Cause | None:
    if evidence.op not in ("xlogy", "special_entr") or not (zero := evidence.at(-1) == 0).any():
        return None
    text = f"a probability was exactly 0 in {evidence.share(zero)}: there the slope of p log p is infinite"
    hint = "work with log-probabilities: log_softmax, and kl_div(..., log_target=True)"
    return Cause(text, hint, Code.UNGUARDED_LOG)


def angle_at_origin(evidence: Evidence) -> Cause | None:
    if evidence.op not in ("atan2", "angle"):
        return None
    radius = evidence.at(0).abs() if evidence.op == "angle" else evidence.at(0).hypot(evidence.at(1))
    if not (near := radius.square() < torch.finfo(radius.dtype).tiny).any():
        return None
    text = f"the point was at or next to the origin in {evidence.share(near)}, where the slope is infinite"
    return Cause(text, "move points with a tiny radius away from the origin before taking the angle")


def no_spread_or_length(evidence: Evidence) -> Cause | None:
    if (
        evidence.op not in SPREADS | _NORMS
        or not (zero := numbers(evidence.output, evidence.elements) == 0).any()
    ):
        return None
    text = f"its result, a root, was exactly 0 in {count(zero)}, where the slope is infinite"
    return Cause(
        text, "take the root yourself with eps inside, as in (squares + 1e-6).sqrt()", Code.UNGUARDED_SQRT
    )


def fully_masked_sum(evidence: Evidence) -> Cause | None:
    if evidence.op not in ("logsumexp", "logaddexp", "logcumsumexp"):
        return None
    if not (masked := evidence.output.isneginf()).any():
        return None
    text = f"a fully masked row: every term was -inf in {count(masked)}, so the gradient takes inf - inf"
    return Cause(text, MASKED_ROW_HINT, Code.MASKED_SOFTMAX)


def scaled_mask(evidence: Evidence) -> Cause | None:
    if not evidence.from_mask or evidence.op not in ("mul", "div"):
        return None
    text = "one operand holds a mask's infinities, so the other's gradient is 0 times inf, which is NaN"
    return Cause(text, "mask after this step, or set the infinities to 0 before it", Code.INF_TIMES_MASK)


def degenerate_decomposition(evidence: Evidence) -> Cause | None:
    if not evidence.call.operator.is_decomposition:
        return None
    if "svd" not in evidence.op and "eig" not in evidence.op:
        text = "degenerate decomposition: the matrix is singular or nearly so, and the gradient inverts it"
        return Cause(text, "add a small multiple of the identity, as in a + 1e-6 * torch.eye(n)")
    values = "singular values" if "svd" in evidence.op else "eigenvalues"
    text = (
        f"degenerate decomposition: {values} repeat or are 0, and the gradient divides by their differences"
    )
    return Cause(text, "add a little noise to the matrix, or use only its values (svdvals, eigvalsh)")


RULES: tuple[Rule, ...] = (
    root_of_zero,
    exponent_of_negative_base,
    edge_of_domain,
    zero_probability,
    angle_at_origin,
    no_spread_or_length,
    fully_masked_sum,
    scaled_mask,
    degenerate_decomposition,
)
