"""Find a loss that was given the wrong kind of value. It then has no minimum, and no learning rate helps."""

from collections.abc import Iterator

from fastnan.diagnosis.causes.domains import POSITIVE, PROBABILITY
from fastnan.diagnosis.causes.evidence import Flaw, Suspect, numbers, suspect_where
from fastnan.diagnosis.causes.refused import TARGET_HINT
from fastnan.diagnosis.causes.roots import find_root, is_layer_output
from fastnan.diagnosis.causes.scene import Scene
from fastnan.diagnosis.tracing.calls import Call
from fastnan.diagnosis.tracing.lineage import Lineage, Node

_MOST_LOSSES = 8
# Interpolated or smoothed targets may stray a little.
_SLACK = 0.01
_TAKE_LOG_PROBABILITIES = ("nll_loss", "kl_div")
_TAKE_PROBABILITIES = {"binary_cross_entropy_with_logits": PROBABILITY, "cross_entropy": POSITIVE}


def loss_calls(lineage: Lineage) -> list[Node]:
    """List the calls inside losses that expect a certain kind of value."""
    watched = (*_TAKE_LOG_PROBABILITIES, *_TAKE_PROBABILITIES)
    return [n for n in lineage.nodes.values() if n.site.op in watched and not n.site.backward][-_MOST_LOSSES:]


def misused_loss(scene: Scene) -> tuple[str, str] | None:
    """Return what is wrong and what to do, if a loss of this step was misused."""
    for node in loss_calls(scene.excerpt.lineage):
        name = node.site.op
        if name in _TAKE_LOG_PROBABILITIES and (layer := next(filter(is_layer_output, node.makers()), None)):
            text = f"{name} expects log-probabilities, but is given the raw output of {scene.spell(layer)}"
            return text, "apply log_softmax to the scores" + (", or use cross_entropy" * (name == "nll_loss"))
        call = scene.excerpt.call_of(node)
        for suspect in _stray_targets(call, node) if call else ():
            stored, values = find_root(suspect, scene.excerpt).stored, numbers(suspect.tensor)
            subject = scene.name(stored) if stored else "its target"
            text = f"{name} expects targets between 0 and 1, but {subject} runs from {values.min():.3g}"
            return f"{text} to {values.max():.3g}", TARGET_HINT
    return None


def _stray_targets(call: Call, node: Node) -> Iterator[Suspect]:
    domain = _TAKE_PROBABILITIES.get(node.site.op)
    # Soft targets are multiplied with the log-probabilities.
    is_soft = node.site.op == "cross_entropy" and call.operator.name == "mul" and len(call.operands) == 2
    if domain and (is_soft or call.operator.name == node.site.op) and node.sources[1]:
        is_target = not (is_soft and node.sources[1].is_learned)
        stray = suspect_where(call.operands[1], lambda v: domain.excess(v) > _SLACK, Flaw.OUTSIDE, domain)
        if stray and is_target:
            yield stray
