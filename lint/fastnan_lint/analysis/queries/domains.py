"""Where each partial function fails, and whether a step can get there."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from fastnan_lint.analysis.interpreter.conventions import names_a_square
from fastnan_lint.analysis.operations.elementwise import log1p_argument
from fastnan_lint.analysis.queries import relations
from fastnan_lint.analysis.values.interval import ANY
from fastnan_lint.analysis.values.value import Evidence, Kind, Source, Step, Value

LOGS = frozenset({"log", "log2", "log10", "log1p", "logit"})
DIVISIONS = frozenset({"div", "reciprocal"})
ROOTS = frozenset({"sqrt", "rsqrt", "pow"})
INVERSE_TRIG = frozenset({"acos", "asin", "atanh", "acosh"})
AT_ORIGIN = frozenset({"hypot", "atan2"})  # their gradient fails where both arguments are 0
PARTIAL = LOGS | DIVISIONS | ROOTS | INVERSE_TRIG | AT_ORIGIN
_AFFINE = ("add", "sub", "mul", "div", "neg")
_RESULTS = {
    "div": "a quotient",
    "mul": "a product",
    "matmul": "a product",
    "clamp": "a clamp",
    "join": "a branch",
}


class Grounds(Enum):
    EVIDENCE = auto()  # the source shows that the bad value can occur
    UNKNOWN = auto()  # nothing rules it out, or only older torch versions fail


class Breach(NamedTuple):
    """An operand that can leave its function's domain."""

    operand: Value
    position: int  # of the operand among the step's arguments
    value: str  # what it can be: "0", "negative", "outside [-1, 1]"
    evidence: Evidence | None
    grounds: Grounds
    in_gradient: bool = False  # the result is finite, and only its gradient is not


def breach_of(step: Step) -> Breach | None:
    """Return how a step of a partial function can fail, whatever later code does about it."""
    if step.result.kind is Kind.SCALAR or not (step.library or step.context.ambient):
        return None
    if step.name in LOGS:
        breach = _of_log(step)
    elif step.name in DIVISIONS:
        breach = _of_quotient(step) if step.name == "div" else _at_zero(step.args[0])
    elif step.name in ROOTS:
        breach = _of_power(step)
    elif step.name in AT_ORIGIN:
        breach = _at_origin(step)
    else:
        breach = _of_inverse_trig(step)
    if breach is not None and not relations.on_arrays(step):
        return breach._replace(grounds=Grounds.UNKNOWN)
    return breach


def unhandled_breach(step: Step) -> Breach | None:
    """Return a breach that no later code mends. Dropping a bad result mends its value, not its gradient."""
    breach = breach_of(step)
    if breach is None or step.context.errors_expected:
        return None
    selection = relations.selecting_mask(step)
    if relations.is_patched(step) or (selection and relations.share_data(selection[1], breach.operand)):
        if not relations.gradient_flows(step):
            return None
        if relations.is_patched(step) and not breach.in_gradient:
            return breach._replace(grounds=Grounds.UNKNOWN)
    return breach


def exponent_of(step: Step) -> float | None:
    """Return the constant exponent of a root or power."""
    return step.args[1].range.constant if step.name == "pow" else {"sqrt": 0.5, "rsqrt": -0.5}[step.name]


def _graded(operand: Value, position: int, value: str, evidence: Evidence | None) -> Breach | None:
    evidence = evidence or operand.lost_eps
    if evidence is not None:
        return Breach(operand, position, value, evidence, Grounds.EVIDENCE)
    trusted = operand.source is Source.FIXED or (operand.source is Source.SETTING and not operand.is_array)
    if trusted and operand.made_by("sub") and operand.range.lo == 0:  # `len(x) - 1`
        trusted = False
    return None if trusted else Breach(operand, position, value, None, Grounds.UNKNOWN)


def _at_zero(x: Value, position: int = 0) -> Breach | None:
    if not x.range.zero or x.margin:
        return None
    # Fresh zeros are mostly filled or added to, so they are evidence only while they are all that is there.
    untouched = x.step.evidence("all zeros") if x.step and x.is_array and x.range.constant == 0 else None
    return _graded(x, position, "0", x.zero or untouched)


def _below_zero(x: Value) -> Breach | None:
    if x.range.lo >= 0:
        return None
    if not x.margin:
        always = x.step.evidence("all negative") if x.step and x.is_array and x.range.hi < 0 else None
        return _graded(x, 0, "negative", x.negative or always)
    # An eps makes up for a 0, not for a sign. A difference is often known by its author to be positive.
    total = x.made_by("add")
    signed = next((term.negative for term in total.args if term.negative), None) if total else None
    if total is None or signed is None or not any(term.is_eps for term in total.args):
        return None
    return Breach(
        x, 0, "negative", signed, Grounds.UNKNOWN if signed.cause == "a difference" else Grounds.EVIDENCE
    )


def _below_offset(x: Value) -> Breach | None:
    """The 1 in `1 + trace` is no eps: it is part of a formula, and the other terms can outweigh it."""
    if x.range.lo >= 0 or x.source is not Source.DATA or not x.made_by("add"):
        return None
    if any((term.range.constant or 0) >= 1 for term in relations.ancestry(x, through=("add",))):
        return Breach(x, 0, "negative", None, Grounds.UNKNOWN)
    return None


def _best(*breaches: Breach | None) -> Breach | None:
    found = [breach for breach in breaches if breach is not None]
    return next(
        (breach for breach in found if breach.grounds is Grounds.EVIDENCE), found[0] if found else None
    )


def _of_quotient(step: Step) -> Breach | None:
    """What is divided can show what the denominator is: `a / (a + b)`, or `x[..., :2] / x[..., 2:]`."""
    numerator, denominator = step.args[:2]
    breach = _at_zero(denominator, 1)
    if breach is None or breach.evidence or denominator.source is not Source.DATA:
        return breach
    total, product = denominator.made_by("add"), numerator.made_by("mul")
    factors = {value.key for value in (numerator, *(product.args if product else ()))}
    if total is not None and any(term.key in factors for term in total.args):
        return _graded(denominator, 1, "0", total.evidence("a sum"))
    if denominator.is_array and denominator.part_of == (numerator.part_of or numerator.key):
        return _graded(denominator, 1, "0", step.evidence("an element of the numerator's tensor"))
    return breach


def _of_log(step: Step) -> Breach | None:
    if step.name == "logit" and step.arg(1, "eps") is not None:
        return None
    x = log1p_argument(step) if step.name == "log1p" else step.args[0]
    breach = _best(_at_zero(x), _below_zero(x))
    if breach is not None and step.name == "log1p":
        return breach._replace(value="-1")
    return breach


def _of_power(step: Step) -> Breach | None:
    x, exponent = step.args[0], exponent_of(step)
    if exponent is None:
        return _of_variable_power(step)
    fractional = exponent % 1 != 0
    negative = (_below_zero(x) or _below_offset(x)) if fractional else None
    if exponent < 0:
        return _best(_at_zero(x), negative)
    if (
        x.step is None
        and x.source is Source.DATA
        and step.operand_nodes
        and names_a_square(step.operand_nodes[0])
    ):
        x = x._replace(zero=x.zero or step.evidence("a square or variance, by its name"))
    slope = _at_zero(x) if fractional and exponent < 1 and _operand_gradient(step) else None
    if slope is not None:
        slope = slope._replace(in_gradient=True)
        clamp = x.made_by("clamp")
        if x.made_by("relu") or (clamp and clamp.arg(1, "min")):  # current torch stops the gradient there
            slope = slope._replace(grounds=Grounds.UNKNOWN)
    return _best(negative, slope)


def _operand_gradient(step: Step) -> bool:
    return step.args[0].grad and relations.gradient_flows(step)


def _of_variable_power(step: Step) -> Breach | None:
    """An exponent that is a size is whole. Any other may be a fraction."""
    x, exponent = step.args[:2]
    if exponent.dtype == "int" or (exponent.kind is Kind.SCALAR and exponent.range.lo >= 1):
        return None
    slope = _at_zero(x) if _operand_gradient(step) or exponent.range.hi < 0 else None
    breach = _best(_below_zero(x), slope and slope._replace(in_gradient=exponent.range.hi >= 0))
    computed = exponent.made_by("div", "reciprocal") or exponent.range.hi < 1 or exponent.is_array
    return breach if breach is None or computed else breach._replace(grounds=Grounds.UNKNOWN)


def _at_origin(step: Step) -> Breach | None:
    first, second = _at_zero(step.args[0]), _at_zero(step.args[1], 1)
    if first is None or second is None or not relations.gradient_flows(step):
        return None
    # Current versions of torch define the gradient of atan2 there.
    shown = step.name == "hypot" and first.grounds is second.grounds is Grounds.EVIDENCE
    grounds = Grounds.EVIDENCE if shown else Grounds.UNKNOWN
    return first._replace(value="0 along with the other argument", grounds=grounds, in_gradient=True)


def _maker_of(x: Value) -> Evidence | None:
    """Return the step that made `x`, looking past constant factors and offsets. `2 * p - 1` has none."""
    for value in relations.ancestry(x, through=_AFFINE):
        step = value.step
        if step is not None and (
            step.name not in _AFFINE or all(arg.source is Source.DATA for arg in step.args)
        ):
            return step.evidence(value.zero.cause if value.zero else _RESULTS.get(step.name, step.name))
    return None


def _of_inverse_trig(step: Step) -> Breach | None:
    x = step.args[0]
    if step.name == "acosh":
        outside, at_end, domain = (
            x.range.lo < 1 and not (x.margin and x.made_by("clamp")),
            x.range.lo == 1,
            "below 1",
        )
    else:
        outside, at_end, domain = (
            x.range.magnitude > 1,
            x.range.magnitude == 1,
            "outside [-1, 1]",
        )
    if (x.source is Source.FIXED and not x.made_by("literal")) or (x.capped and step.name != "acosh"):
        return None
    maker = _maker_of(x)
    if outside:
        return _graded(x, 0, domain, maker if x.source is Source.DATA or x.range != ANY else None)
    if at_end and step.name == "atanh":
        return _graded(x, 0, "exactly 1 or -1", maker)
    if at_end and _operand_gradient(step):
        breach = Breach(x, 0, "exactly 1 or -1", x.lost_eps or maker, Grounds.EVIDENCE, in_gradient=True)
        return breach._replace(grounds=Grounds.UNKNOWN) if x.made_by("clamp") else breach
    return None
