"""`x == nan` to `isnan(x)`, from the library that can take `x`."""

import libcst as cst

from fastnan_lint.analysis.names import dotted_text
from fastnan_lint.fixes.fix import Fix
from fastnan_lint.fixes.site import Site


def isnan(site: Site) -> Fix | None:
    match site.node:
        case cst.Comparison(left=left, comparisons=[cst.ComparisonTarget(operator=test, comparator=right)]):
            value, nan = (right, left) if _nan_library(site, left) else (left, right)
        case _:
            return None
    written_with = _nan_library(site, nan)
    if not written_with or not isinstance(test, cst.Equal | cst.NotEqual):
        return None
    library = _value_library(site, value) or (written_with if written_with != "math" else None)
    argument, spell = site.argument(value), site.namespace.spell
    if library is None and site.namespace.uses("torch"):
        # It may be a tensor or a float, and `torch.isnan` refuses a float.
        library, argument = "torch", f"{spell('torch.as_tensor')}({argument})"
    elif library is None:
        library = "numpy" if site.namespace.uses("numpy") else "math"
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
            library, _, name = (site.hazard.names.resolve(node) or "").partition(".")
            return library if library in ("torch", "numpy", "math") and name.lower() == "nan" else None
    return None


def _value_library(site: Site, value: cst.BaseExpression) -> str | None:
    """Return the library of the compared value, where the source tells."""
    if isinstance(value, cst.Call) and (site.unary(value, "item") or dotted_text(value.func) == "float"):
        return "math"
    operation = site.hazard.operation
    return operation.library if operation else None
