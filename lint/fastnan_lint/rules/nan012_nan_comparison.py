import libcst as cst

from fastnan_lint.analysis.queries.confidence import HIGH
from fastnan_lint.analysis.values.names import dotted_text
from fastnan_lint.analysis.values.value import NAN, Step
from fastnan_lint.rules.fixing.fix import Fix
from fastnan_lint.rules.fixing.site import Site
from fastnan_lint.rules.rule import Fault, rule

_LIBRARIES = ("torch", "numpy", "math")
_CONDITIONS = (cst.If, cst.While, cst.Assert, cst.BooleanOperation, cst.CompIf, cst.IfExp)


def _to_isnan(site: Site) -> Fix | None:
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
    return site.replace(site.node, f"{negation}{spell(f'{library}.isnan')}({argument})", "safe", "use isnan")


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
    likely, uses = site.step.library, site.namespace.uses
    if not uses("torch"):
        return likely or ("numpy" if uses("numpy") else "math")
    if likely == "numpy" or (likely == "torch" and not uses("numpy")):
        return likely
    # A condition takes any type of result. A mask must keep its type, which the spelling of NaN suggests.
    if isinstance(site.cell.parent(site.node), _CONDITIONS):
        return None
    return likely or (written_with if written_with != "math" else None)


@rule(
    {"eq", "ne", "lt", "le", "gt", "ge"},
    summary="Comparison with NaN",
    explanation="""
        NaN equals nothing, not even itself, so == is always false and != always true. The check never
        fires.
    """,
    bad="""
        def is_broken(loss):
            return loss == float("nan")

        result = is_broken(torch.tensor(float("nan")))
    """,
    good="""
        def is_broken(loss):
            return torch.isnan(loss)

        result = is_broken(torch.tensor(float("nan")))
    """,
    fixers=[_to_isnan],
    needs=r"nan\b",
)
def nan_comparison(step: Step) -> Fault | None:
    if not any(operand.ref is NAN.ref for operand in step.args[:2]):
        return None
    outcome = "true" if step.name == "ne" else "false"
    return Fault(f"comparison with NaN is always {outcome}", None, "use isnan", HIGH)
