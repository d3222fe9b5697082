from fastnan_lint.analysis.queries import relations
from fastnan_lint.analysis.queries.domains import LOGS, unhandled_breach
from fastnan_lint.analysis.values.names import dotted_text
from fastnan_lint.analysis.values.value import Kind, Source, Step, Value
from fastnan_lint.catalogue import Code
from fastnan_lint.rules.rule import Fault, fault_from, rule

_ADVICE = {
    "log": "clamp it to a small positive minimum",
    "log1p": "clamp it above -1",
    "logit": "pass an eps",
}


@rule(
    Code.UNGUARDED_LOG,
    "unguarded-log",
    LOGS,
    summary="Log of a value that can be 0 or negative",
    explanation="""
        The log of 0 is -inf and the log of a negative number is NaN. Multiplying the -inf by 0, as an
        entropy does, gives NaN too. A log of a tensor about which nothing is known is reported by default.
    """,
    bad="""
        def entropy(p):
            return -(p * p.log()).sum()

        result = entropy(torch.tensor([0.0, 1.0], requires_grad=True))
    """,
    good="""
        def entropy(p):
            return -(p * p.clamp(min=1e-6).log()).sum()

        result = entropy(torch.tensor([0.0, 1.0], requires_grad=True))
    """,
)
def unguarded_log(step: Step) -> Fault | None:
    breach = unhandled_breach(step)
    if breach is None:
        return None
    fault = fault_from(breach, step, f"{step.name} of", _ADVICE.get(step.name, _ADVICE["log"]))
    if breach.evidence is None and _is_bare_tensor(breach.operand, step) and not relations.is_patched(step):
        return fault._replace(strict=False)
    return fault


def _is_bare_tensor(operand: Value, step: Step) -> bool:
    if step.name == "log1p" and not step.args[0].made_by("neg"):
        return False  # mostly used on counts and magnitudes
    total = operand.made_by("add")
    terms = total.args[:2] if total and all(term.range.constant != 0 for term in total.args) else ()
    if any(term.kind is Kind.UNKNOWN for term in terms):
        return False  # that term may be an eps
    if operand.source is not Source.DATA:  # a scale or a rate kept on `self` is trusted
        return any("prob" in (dotted_text(node) or "") for node in step.operand_nodes)
    # NumPy's log also serves for config scalars, so there the operand must be known to be an array.
    return step.library == "torch" or operand.is_array
