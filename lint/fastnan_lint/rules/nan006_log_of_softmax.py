from fastnan_lint.analysis.queries.domains import LOGS, unhandled_breach
from fastnan_lint.analysis.values.value import Step
from fastnan_lint.catalogue import Code
from fastnan_lint.rules.rule import Fault, fault_from, rule


@rule(
    Code.LOG_OF_SOFTMAX,
    "log-of-softmax",
    LOGS,
    summary="Log of a softmax or sigmoid",
    explanation="""
        In float32 a softmax is exactly 0 for a logit about 104 below the largest, and a sigmoid is exactly
        1 from 17 on. The log of the one, and of 1 minus the other, is -inf. The fused functions stay
        finite.
    """,
    bad="""
        def log_probs(logits):
            return torch.log(F.softmax(logits, dim=-1))

        result = log_probs(torch.tensor([0.0, 200.0], requires_grad=True))
    """,
    good="""
        def log_probs(logits):
            return F.log_softmax(logits, dim=-1)

        result = log_probs(torch.tensor([0.0, 200.0], requires_grad=True))
    """,
)
def log_of_softmax(step: Step) -> Fault | None:
    breach = unhandled_breach(step)
    if breach is None or breach.operand.lost_eps:
        return None
    operand = step.args[0]
    if (total := operand.made_by("add")) is not None and total.args[1].range.constant == 1:
        operand = total.args[0]  # `-p + 1`
    complement = operand.made_by("neg", "sub")
    evidence = complement.args[-1].zero if complement else breach.evidence
    if evidence is None or evidence.cause not in ("softmax", "sigmoid"):
        return None
    if evidence.cause == "sigmoid":
        advice = "use logsigmoid of the negated logits" if complement else "use logsigmoid"
    else:
        advice = "clamp the probability below 1" if complement else "use log_softmax"
    return fault_from(breach._replace(evidence=evidence), step, f"{step.name} of", advice)
