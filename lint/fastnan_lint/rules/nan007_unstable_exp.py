from fastnan_lint.analysis.queries import relations
from fastnan_lint.analysis.queries.exponentials import GROWING, can_overflow, formula_around
from fastnan_lint.analysis.values.value import Source, Step
from fastnan_lint.analysis.wording import operand_text
from fastnan_lint.catalogue import Code
from fastnan_lint.rules.rule import Fault, rule

_STABLE_FORMS = {  # in torch, and in NumPy
    "softmax": ("softmax", "scipy.special.softmax, or subtract the maximum first"),
    "logsumexp": ("logsumexp", "scipy.special.logsumexp"),
    "softplus": ("softplus", "np.logaddexp(0, x)"),
    "sigmoid": ("sigmoid", "scipy.special.expit"),
    "tanh": ("tanh", "np.tanh"),
    "log-cosh": ("x + softplus(-2 * x) - log(2)", "np.logaddexp(x, -x) - log(2)"),
}


@rule(
    Code.UNSTABLE_EXP,
    "unstable-exp",
    GROWING,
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
def unstable_exp(step: Step) -> Fault | None:
    if not can_overflow(step) or step.context.errors_expected or relations.is_patched(step):
        return None
    selection = relations.selecting_mask(step)
    if selection is not None and relations.tests_operand(selection[1], step.args[0]):
        return None  # the large elements are dropped, and another rule looks after their gradient
    operand = operand_text(step)
    formula = formula_around(step)
    if formula is None:
        if step.args[0].source is not Source.DATA:
            return None
        what = f"{step.name} of {operand}, which has no upper bound, can overflow"
        return Fault(what, None, "clamp it from above", strict=True)
    name, outer = formula
    # In `1 / (1 + exp(-x))` only the gradient is NaN, since 1 / inf is 0.
    if name == "sigmoid" and not relations.gradient_flows(step) and not outer.args[0].made_by("exp"):
        return None
    return Fault(
        f"hand-written {name} overflows for a large {operand}",
        step.evidence(f"{step.name} with no upper bound"),
        f"use {_STABLE_FORMS[name][step.library != 'torch']}",
        at=outer if outer.context.statement is step.context.statement else step,
        covers=(outer,),
    )
