"""Survive NaNs in training, and find the line that made them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastnan.callbacks.detector import NanDetectorCallback
    from fastnan.callbacks.drop_rows import DropNanRows
    from fastnan.callbacks.guard import NanGuard
    from fastnan.callbacks.scan import find_nan_items
    from fastnan.check import check_finite, reset_report_budget
    from fastnan.closure import safe_closure
    from fastnan.detector import NanDetector
    from fastnan.diagnosis import diagnose
    from fastnan.incident import NonFiniteError
    from fastnan.incident_file import load_incident
    from fastnan.probe_entry import probe

__all__ = [
    "DropNanRows",
    "NanDetector",
    "NanDetectorCallback",
    "NanGuard",
    "NonFiniteError",
    "check_finite",
    "diagnose",
    "find_nan_items",
    "load_incident",
    "probe",
    "reset_report_budget",
    "safe_closure",
]

# Names load on first use, because torch and fastai are extras.
_HOMES = {
    "DropNanRows": "callbacks.drop_rows",
    "NanDetector": "detector",
    "NanDetectorCallback": "callbacks.detector",
    "NanGuard": "callbacks.guard",
    "NonFiniteError": "incident",
    "check_finite": "check",
    "diagnose": "diagnosis",
    "find_nan_items": "callbacks.scan",
    "load_incident": "incident_file",
    "probe": "probe_entry",
    "reset_report_budget": "check",
    "safe_closure": "closure",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fastnan' has no attribute {name!r}")
    extra = "fastai" if _HOMES[name].startswith("callbacks.") else "torch"
    try:
        module = import_module(f"fastnan.{_HOMES[name]}")
    except ImportError as error:
        if (error.name or "").startswith("fastnan"):
            raise
        message = f"fastnan.{name} needs {extra} ({error}). Install the extra: fastnan[{extra}]"
        raise ImportError(message) from error
    globals()[name] = getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return list(__all__)
