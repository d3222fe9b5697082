from fastnan_lint.analysis.values.value import NAN, Step
from fastnan_lint.catalogue import Code
from fastnan_lint.rules.rule import Fault, rule


@rule(
    Code.NAN_COMPARISON,
    "nan-comparison",
    {"eq", "ne", "lt", "le", "gt", "ge"},
    summary="Comparison with NaN",
    explanation="""
        NaN equals nothing, not even itself, so == is always false and != always true. The check never
        fires.
    """,
    bad="""
        def is_broken(loss):
            return loss == float("nan")

        result = is_broken(torch.tensor(float("nan")))
    """,
    good="""
        def is_broken(loss):
            return torch.isnan(loss)

        result = is_broken(torch.tensor(float("nan")))
    """,
)
def nan_comparison(step: Step) -> Fault | None:
    if not any(operand.ref is NAN.ref for operand in step.args[:2]):
        return None
    outcome = "true" if step.name == "ne" else "false"
    return Fault(f"comparison with NaN is always {outcome}", None, "use isnan")
