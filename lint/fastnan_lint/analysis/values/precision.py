"""How the float types round."""

from __future__ import annotations

import math
import struct

from fastnan_lint.analysis.values.interval import Interval

FLOAT16_MAX = 65504.0
FLOAT32_MAX = 3.4028234663852886e38
_FORMATS = {"float16": struct.Struct("e"), "float32": struct.Struct("f")}
_BFLOAT16_BITS = 8

# Every spelling of a dtype, as an attribute of torch or NumPy, as a string and as a casting method.
DTYPES = {
    spelling: dtype
    for dtype, spellings in {
        "float16": "float16 half HalfTensor",
        "bfloat16": "bfloat16",
        "float32": "float32 float FloatTensor",
        "float64": "float64 double DoubleTensor",
        "int": "int long short int8 int16 int32 int64 LongTensor IntTensor",
        "bool": "bool bool_ byte uint8 BoolTensor ByteTensor",
    }.items()
    for spelling in spellings.split()
}


def round_number(number: float, dtype: str | None) -> float:
    """Return the nearest number that `dtype` holds."""
    if not number or math.isinf(number):
        return number
    if dtype == "bfloat16":
        fraction, exponent = math.frexp(round_number(number, "float32"))
        if math.isinf(fraction):
            return fraction
        return math.ldexp(round(fraction * 2**_BFLOAT16_BITS), exponent - _BFLOAT16_BITS)
    if dtype not in _FORMATS:
        return number
    try:
        return float(_FORMATS[dtype].unpack(_FORMATS[dtype].pack(number))[0])
    except OverflowError:
        return math.copysign(math.inf, number)


def round_range(exact: Interval, dtype: str | None) -> Interval:
    """Round both ends. An end that underflows brings 0 into the range."""
    lo, hi = round_number(exact.lo, dtype), round_number(exact.hi, dtype)
    return Interval(lo, hi, exact.zero or (lo == 0 and exact.lo > 0) or (hi == 0 and exact.hi < 0))


def step_inside(end: float, direction: int) -> float:
    """Return an open end as the closed one a float32 step further up (1) or down (-1)."""
    return end if math.isinf(end) else end + direction * abs(end) * 2.0**-23


def largest_exponent(dtype: str | None) -> float:
    """Return the x past which exp(x) overflows, and below minus which it vanishes."""
    return {"float16": 11.0, "float64": 709.0}.get(dtype or "", 88.0)
