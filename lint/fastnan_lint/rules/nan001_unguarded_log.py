import re

import libcst as cst

from fastnan_lint.analysis.queries import relations
from fastnan_lint.analysis.queries.confidence import LOW, MEDIUM
from fastnan_lint.analysis.queries.domains import LOGS, unhandled_breach
from fastnan_lint.analysis.values.activity import Stage
from fastnan_lint.analysis.values.evidence import Origin, Texture
from fastnan_lint.analysis.values.names import dotted_text
from fastnan_lint.analysis.values.value import Kind, Source, Step, Value
from fastnan_lint.rules.fixing import cures
from fastnan_lint.rules.rule import Fault, fault_from, rule

_ADVICE = {
    "log": "clamp it to a small positive minimum",
    "log1p": "clamp it above -1",
    "logit": "pass an eps",
}
_AS_GOOD_AS_UNKNOWN = (Origin.DIFFERENCE, Origin.COINCIDENCE, Origin.WHOLE, Origin.WEIGHTS)
_POSITIVE_BY_NAME = re.compile(r"(^|[_.])(var|variance|std|stddev|scale|mse|temperature|boxe|size)s?(_|$)")


@rule(
    LOGS,
    summary="Log of a value that can be 0 or negative",
    explanation="""
        The log of 0 is -inf and the log of a negative number is NaN. Multiplying the -inf by 0, as an
        entropy does, gives NaN too. lgamma and digamma have a pole at 0. A log of a tensor about which
        nothing is known is reported by default.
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
    fixers=[cures.keep_in_domain],
    generality=6,
)
def unguarded_log(step: Step) -> Fault | None:
    breach = unhandled_breach(step)
    if breach is None:
        return None
    fault = fault_from(breach, step, f"{step.name} of", _ADVICE.get(step.name, _ADVICE["log"]))
    if breach.operand.texture >= Texture.LABELS and step.result.infinite and _masks_logits(step):
        return fault._replace(confidence=LOW)
    is_unknown = breach.evidence is None or breach.evidence.origin in _AS_GOOD_AS_UNKNOWN
    if (
        is_unknown
        and not breach.doubtful
        and _is_bare_tensor(breach.operand, step)
        and not relations.is_patched(step)
    ):
        return fault._replace(confidence=MEDIUM)
    return fault


def _masks_logits(step: Step) -> bool:
    """`logits + mask.log()` means its -inf."""
    return bool(step.users) and all(user.name == "add" for user in step.users)


def _is_bare_tensor(operand: Value, step: Step) -> bool:
    """Tell an unguarded log of a tensor about which nothing is known, in code that runs for each batch."""
    if step.name in ("lgamma", "digamma") or (step.name == "log1p" and not step.args[0].made_by("neg")):
        return False  # mostly used on counts and magnitudes
    if step.context.activity.stage is Stage.SETUP or step.library != "torch":
        return False
    total = operand.made_by("add")
    terms = total.args[:2] if total and all(term.range.constant != 0 for term in total.args) else ()
    if any(term.kind is Kind.UNKNOWN for term in terms):
        return False  # that term may be an eps
    if any((term.range.constant or 0) >= 1 for term in terms):
        return False  # as with log1p
    if operand.made_by("div") and not any(user.name == "mul" for user in step.users):
        return False  # a ratio of sizes or rates. In a divergence, it is weighted
    names = " ".join(
        dotted_text(node.value if isinstance(node, cst.Subscript) else node) or ""
        for node in step.operand_nodes
    )
    if operand.source is not Source.DATA or names.startswith(
        "self."
    ):  # a scale or a rate kept on `self` is trusted
        return "prob" in names
    return operand.texture is not Texture.STEADY and not _POSITIVE_BY_NAME.search(names)
