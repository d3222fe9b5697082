"""Unsafe fixes that keep an operand inside its operation's domain: a clamp, or an eps."""

import re

import libcst as cst

from fastnan_lint.rules.fixing.fix import Fix
from fastnan_lint.rules.fixing.site import Site, number, operands
from fastnan_lint.sources.edits import Edit

_LOGS = ("log", "log2", "log10")
_ROOTS = ("sqrt", "rsqrt")
_INVERSE_TRIG = ("acos", "asin", "atanh", "arccos", "arcsin", "arctanh")
_EPS_NAME = re.compile(r"eps|smooth|tiny|small", re.IGNORECASE)
_LARGEST_EPS = 1e-2
# How the clamps that are written here end. A finding that outlives a guard gets no second one.
_CLAMPED = re.compile(r"(?:min=|, )(?:-1 \+ |1 - )?1e-[368]\)$")


def _margins(site: Site) -> tuple[str, str]:
    """Return margins that survive rounding: one to keep from 0, and one to keep from 1."""
    evidence = site.hazard.evidence
    is_half = re.search(r"float16|\bhalf\b", (evidence.cause if evidence else "") + site.cell.code(site.node))
    return ("1e-3", "1e-3") if is_half else ("1e-8", "1e-6")


def clamp_operand(site: Site) -> Fix | None:
    """Clamp the operand of a log, a root or an inverse trigonometric function."""
    applied = site.applied(site.node, *_LOGS, "log1p", *_ROOTS, *_INVERSE_TRIG)
    if not applied or (applied.options and not applied.module):  # `backend.log(x)` is no tensor's method
        return None
    from_zero, from_one = _margins(site)
    if applied.name in _INVERSE_TRIG:
        return _clamp(site, applied.operand, applied.library, f"-1 + {from_one}", f"1 - {from_one}")
    lowest = f"-1 + {from_one}" if applied.name == "log1p" else from_zero
    return _clamp(site, applied.operand, applied.library, lowest)


def clamp_base(site: Site) -> Fix | None:
    """Clamp the base of a power."""
    operation = site.hazard.operation
    if not operation or operation.name != "pow" or operation.in_place or len(operation.operands) != 2:
        return None
    base, exponent = operation.operands
    power = number(exponent)
    if power is not None and power % 1 == 0:  # a negative base is fine there, and must stay as it is
        return _add_eps(site, base)
    # In `beta ** step` the exponent may be the only tensor, and a float has no `clamp`.
    maker = site.hazard.operation_at(base)
    is_constant = not re.search(r"\b[^\W\d]", site.code(exponent))
    if not operation.library or not (is_constant or (maker and maker.library == operation.library)):
        return None
    return _clamp(site, base, operation.library, _margins(site)[0])


def pad_denominator(site: Site) -> Fix | None:
    """Add an eps. A clamp would turn every negative denominator into a tiny positive one."""
    operation = site.hazard.operation
    if operation and operation.name == "div" and len(operation.operands) == 2:
        return _add_eps(site, operation.operands[1])
    if reciprocal := site.unary(site.node, "reciprocal"):
        return _add_eps(site, reciprocal.operand)
    return None


def move_eps_inside(site: Site) -> Fix | None:
    """`a / b + eps` to `a / (b + eps)`, and likewise for a log or a root."""
    for addition in (site.node, site.cell.parent(site.node)):
        terms = operands(addition, cst.Add)
        if not terms:
            continue
        for term, eps in (terms, terms[::-1]):
            if _is_eps(site, eps) and (operand := _risky_operand(site, term)):
                text, inner = site.cell.text, _padded(site, operand, site.code(eps))
                start, end = site.cell.span(term)
                return site.replace(
                    addition, text[start : inner.start] + inner.replacement + text[inner.end : end], "unsafe"
                )
    return None


def _is_eps(site: Site, node: cst.BaseExpression) -> bool:
    if (value := number(node)) is not None:
        return 0 < value <= _LARGEST_EPS
    return isinstance(node, cst.Name | cst.Attribute) and bool(_EPS_NAME.search(site.code(node)))


def _risky_operand(site: Site, term: cst.BaseExpression) -> cst.BaseExpression | None:
    if quotient := operands(term, cst.Divide):
        return quotient[1]
    if applied := site.unary(term, *_LOGS, *_ROOTS):
        return applied.operand
    return None


def _padded(site: Site, operand: cst.BaseExpression, eps: str) -> Edit:
    binds_tighter = isinstance(operand, cst.BinaryOperation) and not isinstance(
        operand.operator, cst.BitAnd | cst.BitOr | cst.BitXor | cst.LeftShift | cst.RightShift
    )
    if binds_tighter or isinstance(operand, cst.Name | cst.Attribute | cst.Call | cst.Subscript):
        code = f"{site.argument(operand)} + {eps}"
    else:
        code = f"({site.argument(operand)}) + {eps}"
    stands_alone = operand.lpar or isinstance(site.cell.parent(operand), cst.Arg | cst.AugAssign)
    return Edit(*site.cell.span(operand), code if stands_alone else f"({code})")


def _add_eps(site: Site, operand: cst.BaseExpression) -> Fix | None:
    eps = _margins(site)[0]
    if (terms := operands(operand, cst.Add)) and site.code(terms[1]) == eps:
        return None
    return site.fix("unsafe", _padded(site, operand, eps))


def _clamp(site: Site, operand: cst.BaseExpression, library: str, low: str, high: str = "") -> Fix | None:
    x = site.argument(operand)
    if isinstance(operand, cst.Call) and _CLAMPED.search(x):
        return None
    if library == "torch":
        code = f"{site.primary(operand)}.clamp({f'{low}, {high}' if high else f'min={low}'})"
    elif library == "numpy":
        function = site.namespace.spell("numpy.clip" if high else "numpy.maximum")
        code = f"{function}({x}, {low}, {high})" if high else f"{function}({x}, {low})"
    elif "min" in site.names.bound or "max" in site.names.bound:
        return None
    else:
        code = f"min(max({x}, {low}), {high})" if high else f"max({x}, {low})"
    return site.fix("unsafe", Edit(*site.cell.span(operand, parentheses=True), code))
