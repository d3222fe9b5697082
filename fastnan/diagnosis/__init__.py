"""Replay a failed batch, and say where its fatal value was born."""

from fastnan.diagnosis.investigation import diagnose, fails, investigate
from fastnan.diagnosis.record import Diagnosis, Mention, Operand

__all__ = ["Diagnosis", "Mention", "Operand", "diagnose", "fails", "investigate"]
