"""Ranges of real numbers, and arithmetic on them."""

from __future__ import annotations

from collections.abc import Callable
from math import ceil, floor, inf, isfinite
from typing import NamedTuple


class Interval(NamedTuple):
    """The numbers from `lo` to `hi`, without 0 unless `zero` says so.

    An end at 0 is open when `zero` is false. Any other open end is stored as the next float inside it.
    An infinite end means "unbounded": it is a member only of the range that holds nothing else.
    """

    lo: float
    hi: float
    zero: bool

    @property
    def constant(self) -> float | None:
        return self.lo if self.lo == self.hi else None

    @property
    def positive(self) -> bool:
        return self.lo >= 0 and not self.zero

    @property
    def magnitude(self) -> float:
        return max(-self.lo, self.hi)

    def holds(self, number: float) -> bool:
        return self.lo <= number <= self.hi and (self.zero or number != 0)


def between(lo: float, hi: float, *, zero: bool = True) -> Interval:
    """Return the range from `lo` to `hi`. `zero=False` leaves 0 out."""
    if lo != lo:  # inf - inf: nothing is known of that end
        lo = -inf
    if hi != hi:
        hi = inf
    return Interval(lo, hi, lo <= 0 <= hi and (zero or lo == hi))


def exactly(number: float) -> Interval:
    return between(number, number)


ANY = between(-inf, inf)
NONZERO = between(-inf, inf, zero=False)
NON_NEGATIVE = between(0, inf)
POSITIVE = between(0, inf, zero=False)
AT_LEAST_ONE = between(1, inf)
UNIT = between(0, 1)
SIGNED_UNIT = between(-1, 1)


def hull(a: Interval, b: Interval) -> Interval:
    return Interval(min(a.lo, b.lo), max(a.hi, b.hi), a.zero or b.zero)


def meet(a: Interval, b: Interval) -> Interval | None:
    """Return what lies in both ranges, or None if nothing does."""
    lo, hi, zero = max(a.lo, b.lo), min(a.hi, b.hi), a.zero and b.zero
    if lo > hi or (lo == hi == 0 and not zero):
        return None
    return Interval(lo, hi, zero)


def widen(before: Interval, after: Interval) -> Interval:
    """Push each end that a loop moved as far as its sign allows, so that one more pass covers every pass."""
    lo = before.lo if after.lo >= before.lo else 0 if after.lo >= 0 else -inf
    hi = before.hi if after.hi <= before.hi else 0 if after.hi <= 0 else inf
    return Interval(lo, hi, before.zero or after.zero)


def negate(a: Interval) -> Interval:
    return Interval(-a.hi, -a.lo, a.zero)


def add(a: Interval, b: Interval) -> Interval:
    same_sign = (a.lo >= 0 and b.lo >= 0) or (a.hi <= 0 and b.hi <= 0)
    zero = a.zero and b.zero if same_sign or 0 in (a.constant, b.constant) else True
    return between(a.lo + b.lo, a.hi + b.hi, zero=zero)


def multiply(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0.0 for x in (a.lo, a.hi) for y in (b.lo, b.hi)]
    return between(min(corners), max(corners), zero=a.zero or b.zero)


def reciprocal(a: Interval) -> Interval:
    if a.lo < 0 < a.hi or a.constant == 0:
        return NONZERO
    if a.hi <= 0:
        return negate(reciprocal(negate(a)))
    return between(1 / a.hi, 1 / a.lo if a.lo else inf, zero=False)


def absolute(a: Interval) -> Interval:
    return Interval(max(a.lo, -a.hi, 0), a.magnitude, a.zero)


def maximum(a: Interval, b: Interval) -> Interval:
    zero = (a.zero and (b.lo < 0 or b.zero)) or (b.zero and a.lo < 0)
    return between(max(a.lo, b.lo), max(a.hi, b.hi), zero=zero)


def minimum(a: Interval, b: Interval) -> Interval:
    return negate(maximum(negate(a), negate(b)))


def rising(function: Callable[[float], float], a: Interval, domain: Interval = ANY) -> Interval:
    """Return the image of `a` under a rising function. What lies outside `domain` is NaN, so is left out."""

    def at(x: float, limit: float) -> float:
        try:
            return function(x)
        except (ValueError, OverflowError):
            return limit

    a = meet(a, domain) or domain
    return between(at(a.lo, -inf), at(a.hi, inf), zero=a.zero or at(0, inf) != 0)


def power(a: Interval, exponent: float) -> Interval:
    if exponent == 0:
        return exactly(1)
    if exponent < 0:
        return reciprocal(power(a, -exponent))
    if exponent % 2 == 1:
        return rising(lambda x: float(x) ** exponent, a)
    return rising(lambda x: float(x) ** exponent, absolute(a) if exponent % 2 == 0 else a, NON_NEGATIVE)


def whole_numbers(a: Interval) -> Interval:
    """Return a range that holds the members of `a` however they are rounded."""
    return between(floor(a.lo) if isfinite(a.lo) else a.lo, ceil(a.hi) if isfinite(a.hi) else a.hi)


def total(a: Interval) -> Interval:
    """Return the range of a sum of one or more members of `a`."""
    if a.lo >= 0:
        return between(a.lo, inf if a.hi else 0, zero=a.zero)
    return negate(total(negate(a))) if a.hi <= 0 else ANY
