"""What a diagnosis found, as frozen records that hold no tensors."""

from dataclasses import dataclass
from typing import Literal

Phase = Literal["input", "target", "parameter", "forward", "backward"]


@dataclass(frozen=True)
class Operand:
    """One tensor that the faulty operation was given."""

    shape: tuple[int, ...]
    dtype: str
    min: float | None  # over the finite elements; None when there is none
    max: float | None
    nan_count: int
    inf_count: int


@dataclass(frozen=True)
class Diagnosis:
    """Where a fatal value was born, why, and from which samples."""

    phase: Phase
    cause: str
    file: str | None = None
    line: int | None = None
    source: str | None = None  # the text of that line
    op: str | None = None
    module: str | None = None  # its path in the model, as `named_modules` gives it
    operands: tuple[Operand, ...] = ()
    rows: tuple[int, ...] = ()  # positions in the batch, sorted
    items: tuple[int, ...] = ()  # the rows' dataset indices, where these can be known
    columns: tuple[str, ...] = ()  # for tabular data
    hint: str | None = None
    rule: str | None = None  # the fastnan-lint rule that finds this kind of fault
