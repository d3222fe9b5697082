"""The operation table: for each canonical name, a pure function from a step to its result."""

from typing import NamedTuple

from fastnan_lint.analysis.operations import arithmetic, creation, elementwise, reductions, selection
from fastnan_lint.analysis.operations.derive import Transfer


class Entry(NamedTuple):
    transfer: Transfer
    operands: int  # how many positional arguments the transfer reads without looking


def _entries(operands: int, *tables: dict[str, Transfer]) -> dict[str, Entry]:
    return {name: Entry(transfer, operands) for table in tables for name, transfer in table.items()}


TABLE = {
    **_entries(0, creation.OTHERS, arithmetic.VARIADIC),
    **_entries(1, elementwise.UNARY, selection.UNARY),
    **_entries(1, arithmetic.OTHERS, elementwise.OTHERS, reductions.OTHERS, selection.OTHERS),
    **_entries(2, arithmetic.BINARY, elementwise.BINARY, selection.BINARY),
    **_entries(3, selection.TERNARY),
}
UNARY = frozenset({*elementwise.UNARY, *selection.UNARY})
REDUCTIONS = frozenset(reductions.OTHERS)
CREATIONS = frozenset(creation.OTHERS)
