import libcst as cst

from fastnan_lint.analysis.values.names import dotted_text
from fastnan_lint.analysis.values.value import Step
from fastnan_lint.catalogue import Code
from fastnan_lint.rules.rule import Fault, rule


@rule(
    Code.ANOMALY_MODE,
    "anomaly-mode",
    {"detect_anomaly", "configure"},
    summary="Anomaly mode left on",
    explanation="""
        Anomaly mode records a stack trace for every operation and checks every gradient, which slows
        training down a great deal. Set with a plain call, it stays on for the whole process. Behind a flag
        or a test it is not reported.
    """,
    bad="""
        torch.autograd.set_detect_anomaly(True)
    """,
    good="""
        debug = False
        torch.autograd.set_detect_anomaly(debug)
    """,
)
def anomaly_mode(step: Step) -> Fault | None:
    if step.context.conditional or not isinstance(step.node, cst.Call):
        return None
    switches = {dotted_text(arg.keyword): dotted_text(arg.value) for arg in reversed(step.node.args)}
    if step.name == "configure":
        is_on = switches.get("detect_anomaly") == "True"
    else:
        is_on = switches.get(None, switches.get("mode", "True")) == "True"
    if not is_on:
        return None
    return Fault(
        "anomaly mode is always on, which slows every step", None, "remove it or put it behind a flag"
    )
