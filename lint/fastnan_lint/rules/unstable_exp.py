from fastnan_lint.analysis import relations
from fastnan_lint.analysis.exponentials import can_overflow, formula_around
from fastnan_lint.analysis.value import Source, Step
from fastnan_lint.analysis.wording import operand_text
from fastnan_lint.catalogue import Code
from fastnan_lint.rules.rule import Problem, rule

_IN_NUMPY = {
    "softmax": "scipy.special.softmax, or subtract the maximum first",
    "logsumexp": "scipy.special.logsumexp",
    "softplus": "np.logaddexp(0, x)",
    "sigmoid": "scipy.special.expit",
    "tanh": "np.tanh",
}


@rule(
    Code.UNSTABLE_EXP,
    "unstable-exp",
    {"exp", "expm1"},
    summary="An exp that can overflow, as in a hand-written softmax",
    explanation="""
        In float32 exp is inf past 88. A hand-written softmax, logsumexp, softplus or sigmoid then gives NaN
        or inf where the true answer is small, and torch has a stable form of each. Any other exp of an
        unbounded value is reported with --strict.
    """,
    bad="""
        def softplus(x):
            return torch.log(1 + torch.exp(x))

        result = softplus(torch.tensor([100.0], requires_grad=True))
    """,
    good="""
        def softplus(x):
            return F.softplus(x)

        result = softplus(torch.tensor([100.0], requires_grad=True))
    """,
)
def unstable_exp(step: Step) -> Problem | None:
    if not can_overflow(step) or step.place.errors_expected or relations.is_patched(step):
        return None
    operand = operand_text(step)
    formula = formula_around(step)
    if formula is None:
        if step.args[0].source is not Source.DATA:
            return None
        what = f"exp of {operand}, which has no upper bound, can overflow"
        return Problem(what, None, "clamp it from above", strict=True)
    name, outer = formula
    if name == "sigmoid" and not relations.gradient_flows(step):  # 1 / inf is 0; only the gradient is NaN
        return None
    return Problem(
        f"hand-written {name} overflows for a large {operand}",
        step.evidence("exp with no upper bound"),
        f"use {name}" if step.library == "torch" else f"use {_IN_NUMPY[name]}",
        at=outer if outer.place.statement is step.place.statement else step,
        covers=(outer,),
    )
