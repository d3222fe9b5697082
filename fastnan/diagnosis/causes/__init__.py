"""Say in plain words why a value was born, from the operands of the call that made it."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from fastnan_lint.catalogue import Code

from fastnan.diagnosis.causes import backward, forward
from fastnan.diagnosis.causes.evidence import UNKNOWN, Cause, Evidence, Rule, count
from fastnan.diagnosis.tracing.calls import Call
from fastnan.tensors.values import floats, is_finite, magnitude, non_finite


def explain(evidence: Evidence, differentiated: Call | None) -> Cause:
    """Explain a non-finite value. One born in the backward pass comes with its forward call, if known."""
    output = floats(differentiated.outputs[0]) if differentiated and differentiated.outputs else None
    if differentiated is not None and output is not None:
        whole = Evidence(
            differentiated, output, torch.ones_like(output, dtype=torch.bool), evidence.from_mask
        )
        made_bad_values = not is_finite(output) and all(map(is_finite, differentiated.operands))
        if made_bad_values and (cause := _first(forward.RULES, replace(whole, elements=non_finite(output)))):
            return hidden_from_loss(cause)
        if cause := _first(backward.RULES, whole):
            return cause
    cause = _first(forward.RULES, evidence) or UNKNOWN
    if evidence.call.site.backward and cause is not UNKNOWN:
        return replace(cause, text=f"in the gradient's {evidence.op}, {cause.text}")
    return cause


def hidden_from_loss(cause: Cause) -> Cause:
    """Add that the forward value never reached the loss, and spoiled the gradient all the same."""
    text = (
        f"{cause.text}; a where or mask hid the forward value from the loss, "
        "but the backward pass still computes 0 times inf, or 0 times NaN"
    )
    if cause.rule is Code.MASKED_SOFTMAX:
        return replace(cause, text=text)
    hint = "make the input safe before this operation, as in f(torch.where(ok, x, 1.0)), then mask the result"
    return Cause(text, hint, Code.UNSAFE_WHERE_BRANCH)


def explain_growth(evidence: Evidence) -> Cause:
    """Explain a call that made finite values so large that a gradient's square overflows."""
    largest = max(map(magnitude, evidence.call.operands), default=0.0)
    text = (
        f"it made values of {magnitude(evidence.output):.3g} from operands of at most {largest:.3g}, in "
        f"{count(evidence.elements)}: the gradient is finite, but its square overflows float32"
    )
    hint = "bound this step, with an eps in a denominator, root or log, or a clamp on an exponent"
    return Cause(text, hint, is_overflow=True)


def _first(rules: Iterable[Rule], evidence: Evidence) -> Cause | None:
    if evidence.call.operator.is_pointwise and any(t.is_sparse for t in evidence.call.operands):
        return None
    return next((cause for rule in rules if (cause := rule(evidence))), None)
