"""`x == nan` to `isnan(x)`, from the library that can take `x`."""

import libcst as cst

from fastnan_lint.analysis.values.names import dotted_text
from fastnan_lint.rules.fixing.fix import Fix
from fastnan_lint.rules.fixing.site import Site

_LIBRARIES = ("torch", "numpy", "math")
_CONDITIONS = (cst.If, cst.While, cst.Assert, cst.BooleanOperation, cst.CompIf, cst.IfExp)


def isnan(site: Site) -> Fix | None:
    match site.node:
        case cst.Comparison(left=left, comparisons=[cst.ComparisonTarget(operator=test, comparator=right)]):
            value, nan = (right, left) if _nan_library(site, left) else (left, right)
        case _:
            return None
    written_with = _nan_library(site, nan)
    if not written_with or not isinstance(test, cst.Equal | cst.NotEqual):
        return None
    library = _value_library(site, value, written_with)
    argument, spell = site.argument(value), site.namespace.spell
    if library is None:
        # It may be a tensor, an array or a float, and each `isnan` refuses one of those.
        library, argument = "torch", f"{spell('torch.as_tensor')}({argument})"
    negation = "" if isinstance(test, cst.Equal) else "not " if library == "math" else "~"
    if library == "math" and not site.namespace.existing("math.isnan") and written_with == "numpy":
        library = "numpy"
    return site.replace(site.node, f"{negation}{spell(f'{library}.isnan')}({argument})", "safe")


def _nan_library(site: Site, node: cst.BaseExpression) -> str | None:
    """Return the library of a NaN that is spelled out, with "math" for `float("nan")`."""
    match node:
        case cst.Call(func=cst.Name(value="float"), args=[cst.Arg(value=cst.SimpleString() as text)]):
            return "math" if text.raw_value.strip().lstrip("+-").lower() == "nan" else None
        case cst.Name() | cst.Attribute():
            library, _, name = (site.names.resolve(node) or "").partition(".")
            return library if library in _LIBRARIES and name.lower() == "nan" else None
    return None


def _value_library(site: Site, value: cst.BaseExpression, written_with: str) -> str | None:
    """Return the library of the compared value, or None if it may as well be torch's as not."""
    if isinstance(value, cst.Call):
        if site.unary(value, "item") or dotted_text(value.func) in ("float", "int", "len"):
            return "math"
        if (package := (site.names.resolve(value) or "").partition(".")[0]) in _LIBRARIES:
            return package
    operation, uses = site.hazard.operation, site.namespace.uses
    likely = operation.library if operation else None
    if not uses("torch"):
        return likely or ("numpy" if uses("numpy") else "math")
    if likely == "numpy" or (likely == "torch" and not uses("numpy")):
        return likely
    # A condition takes any type of result. A mask must keep its type, which the spelling of NaN suggests.
    if isinstance(site.cell.parent(site.node), _CONDITIONS):
        return None
    return likely or (written_with if written_with != "math" else None)
