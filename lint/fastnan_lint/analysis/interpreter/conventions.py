"""What names and annotations say about a value that the source does not define."""

from __future__ import annotations

import re
from functools import lru_cache

import libcst as cst

from fastnan_lint.analysis.values.interval import ANY, AT_LEAST_ONE, POSITIVE, between
from fastnan_lint.analysis.values.names import dotted_text
from fastnan_lint.analysis.values.value import EPS_LIMIT, NOT_A_NUMBER, UNKNOWN, Kind, Source, Value, scalar

SIZE = scalar(AT_LEAST_ONE)
EPS = scalar(between(1e-6, EPS_LIMIT))
SETTING = Value(source=Source.SETTING)
_CONFIG_SCALAR = scalar(ANY)
_UNTRAINED = Value()  # data that no gradient flows into
_MASK = Value(dtype="bool")

_BY_NAME = [
    (re.compile(pattern, re.IGNORECASE), value)
    for pattern, value in [
        (r"(^|_)(eps|epsilon|tiny|small|jitter|smooth|fudge)\d*(_|$)", EPS),
        (r"^(n|num|nb)_|^[ndk]$|(^|_)(size|dims?|len|steps|channels|classes|heads|bs)$", SIZE),
        (r"^d_(?!.*(real|fake|loss|logit|prob|pred|score))", SIZE),  # a width, unless of a discriminator
        (r"(^|_)(temp|temperature|tau|lr|rate)$", scalar(POSITIVE)),
        (r"(^|_)(cfg|config|args|opts?|options|hparams|hyp|settings|flags)$", SETTING),
        (r"(^|_)(path|dir|folder|root|filename|fname|dest|name)$", NOT_A_NUMBER),
        (r"(^|_)(causal|future|subsequent|tril|triu)_mask$", _MASK._replace(source=Source.FIXED)),
        (r"(^|_)masks?_?\d?$|^(valid|keep)$", _MASK),
        (r"(^|_)(targets?|targs?|labels?|gt|true|lengths|counts?|grads?)(_|$)", _UNTRAINED),
    ]
]

_GUARD = re.compile(r"clamp|clip|(^|_)safe|stabili[sz]e|positive|nonzero|(lower|upper)_?bound", re.IGNORECASE)
# A running average of squares is an optimizer's or a normalizer's state, which no gradient flows into.
_SQUARE = re.compile(
    r"^(?!.*(avg|running|moving))(.*_)?(var|variance|sq|sqr|squared?)(_|$)|^(r|d|dist|norm|theta|sigma)2$"
)
_MEASURE = re.compile(
    r"^(?!.*(safe|stable|clamp|clip|log|layer|batch_norm|group))(.*_)?"
    r"((l2|sq|squared|vector)_?norm|std|var|variance|sum|dist|distances?|areas?|magnitude|energy|dot)\d?(_|$)"
)

_BY_TYPE = {
    "int": SIZE,
    "float": _CONFIG_SCALAR,
    "bool": _CONFIG_SCALAR,
    "ndarray": Value(Kind.ARRAY),
    "NDArray": Value(Kind.ARRAY),
    "BoolTensor": Value(Kind.TENSOR, between(0, 1), dtype="bool"),
    "LongTensor": Value(Kind.TENSOR, dtype="int"),
    "HalfTensor": Value(Kind.TENSOR, grad=True, dtype="float16"),
    **dict.fromkeys(["Tensor", "FloatTensor", "Parameter"], Value(Kind.TENSOR, grad=True)),
    **dict.fromkeys(["str", "bytes", "Path", "PurePath"], NOT_A_NUMBER),
}
_WRAPPERS = frozenset({"Optional", "Union", "Final", "list", "List", "tuple", "Tuple", "Sequence"})


@lru_cache(maxsize=4096)
def by_name(name: str) -> Value | None:
    """Return what a name such as `eps`, `num_heads` or `mask` conventionally holds."""
    return next((value for pattern, value in _BY_NAME if pattern.search(name)), None)


def is_initial(name: str) -> bool:
    """Tell `d`, `K` or `d_net`: a size if it is used as a number, but as often a dict, a key or a network."""
    return len(name) == 1 or name[:2].lower() == "d_"


@lru_cache(maxsize=4096)
def is_measure(function: str) -> bool:
    """Tell from a function's name that it gives a length, a spread or a total, which is 0 for some input."""
    return _MEASURE.search(function) is not None


@lru_cache(maxsize=4096)
def is_guard(function: str) -> bool:
    """Tell from a function's name that it keeps its result in a safe range."""
    return _GUARD.search(function) is not None


def names_a_square(node: cst.BaseExpression) -> bool:
    """Tell a variable such as `var`, `dist_sq` or `theta2`."""
    return isinstance(node, cst.Name) and _SQUARE.search(node.value) is not None


def by_annotation(node: cst.BaseExpression) -> Value | None:
    """Return what an annotation holds. A union counts as a tensor if it can be one, a list as its members."""
    if isinstance(node, cst.BinaryOperation):
        parts = [node.left, node.right]
    elif isinstance(node, cst.Subscript) and _last_word(node.value) in _WRAPPERS:
        parts = [part.slice.value for part in node.slice if isinstance(part.slice, cst.Index)]
    else:
        return _BY_TYPE.get(_last_word(node.value if isinstance(node, cst.Subscript) else node))
    found = [value for value in map(by_annotation, parts) if value is not None]
    return next((value for value in found if value.is_array), found[0] if found else None)


def declared(name: str, annotation: cst.Annotation | None, otherwise: Value = UNKNOWN) -> Value:
    """Return what a parameter holds, from its annotation and its name."""
    named, typed = by_name(name), by_annotation(annotation.annotation) if annotation else None
    if typed is None:
        return named or otherwise
    if named is None:
        return typed._replace(source=min(typed.source, otherwise.source))
    if typed.is_array and named in (_MASK, _UNTRAINED):
        return typed._replace(grad=False, dtype=typed.dtype or named.dtype)
    return named if typed.kind is named.kind else typed


def _last_word(node: cst.BaseExpression) -> str:
    text = node.raw_value if isinstance(node, cst.SimpleString) else dotted_text(node) or ""
    return text.rpartition(".")[2]
