"""Say why an optimizer's step spoiled the weights, by taking that step again on copies."""

from fastnan.diagnosis.optimizer.reasons import Reason, explain_step

__all__ = ["Reason", "explain_step"]
