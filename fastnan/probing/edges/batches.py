"""Situations that concern the batch as a whole."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastnan.diagnosis.layout import Layout
from fastnan.probing.data.fields import Field, Fields
from fastnan.probing.edges.edge import Edge, Family, Situation, Write, plain
from fastnan.probing.edges.recipes import Recipe
from fastnan.probing.edges.samples import Recipes, edited

_EVERY_ROW = slice(None)


def uniform_edge(field: Field, recipe: Recipe) -> Edge | None:
    """Apply a recipe to every sample."""
    values = edited(field, recipe, _EVERY_ROW) if recipe.is_uniform else None
    if values is None:
        return None
    if (values == values[0]).all():
        values = values[0].clone()
    subject = f"every sample's {field.name}" if field.has_rows else f"every entry of {field.name}"
    return Edge(f"{subject} {recipe.words}", (Write(field, _EVERY_ROW, values),))


def whole_batches(fields: Fields, recipes: Recipes) -> Iterator[Situation]:
    """Yield the situations, the cheapest and likeliest first."""
    edges = list(_short_batches(fields.layout))
    for field in sorted(recipes, key=lambda field: not field.is_target):
        if field.has_rows or field.domain.kind == "mask":
            edges += filter(None, (uniform_edge(field, recipe) for recipe in recipes[field]))
    for field in recipes:
        for words, where, values in (*_constant_columns(field), *_rare_classes(field)):
            changed = field.values.clone()
            changed[where] = values
            if not torch.equal(changed, field.values) and field.domain.allows(changed, field.values):
                edges.append(Edge(words, (Write(field, where, values),)))
    return (Situation(Family.BATCH, (edge,)) for edge in edges)


def _short_batches(layout: Layout) -> Iterator[Edge]:
    for count, words in ((1, "one sample"), (2, "two samples")):
        if count < layout.size:
            yield Edge(f"the batch has only {words}", recut=partial(_first_rows, layout, count))


def _first_rows(layout: Layout, count: int, _: Any) -> Any:
    return layout.without(range(count, layout.size))


def _constant_columns(field: Field) -> Iterator[tuple[str, Any, Tensor]]:
    values = field.values
    if field.domain.kind != "real" or len(values) < 2:
        return
    if field.is_target or values[0].numel() == 1:
        yield f"every sample has the same {field.name}", _EVERY_ROW, _rounded(field, values[:1])
    if values.ndim in (2, 3) and values[0].numel() > 1:
        where = (..., -1) if values.shape[-1] > 1 else (_EVERY_ROW, -1)
        yield f"a column of the {field.name} is all 0", where, values.new_zeros(())
        yield (
            f"a column of the {field.name} is constant",
            where,
            values[where].flatten()[0].bfloat16().to(values),
        )


def _rounded(field: Field, values: Tensor) -> Tensor:
    """With few digits a mean is exact, and so the spread is exactly 0."""
    return field.domain.project(values.bfloat16())


def _rare_classes(field: Field) -> Iterator[tuple[str, Any, Tensor]]:
    values, domain = field.values, field.domain
    if domain.kind not in ("whole", "mask") or len(values) < 2:
        return
    if domain.kind == "mask" and not domain.structure("simplex"):
        assert domain.levels is not None
        for level, other in (domain.levels, domain.levels[::-1]):
            lone = torch.full_like(values, level)
            lone.view(-1)[0] = other
            yield f"the whole batch's {field.name} holds a single {plain(other)}", _EVERY_ROW, lone
        if values.ndim == 2 and values.shape[1] > 1:
            yield f"a column of the {field.name} is empty", (..., -1), values.new_tensor(domain.levels[0])
    elif domain.kind == "whole" and (field.has_rows or values.ndim > 1) and domain.least < domain.greatest:
        # Counting up to the greatest, as graphs and scatters do, leaves a gap only below it.
        absent = values[values < domain.greatest].max()
        stand_in = values.new_tensor(domain.least if absent > domain.least else domain.greatest)
        if values.ndim != 2 or not field.has_rows:
            yield f"the {field.name} is nowhere {plain(float(absent))}", values == absent, stand_in
        if values[0].numel() == 1:
            lone = torch.full_like(values, domain.greatest)
            lone[0] = absent
            yield f"only one sample's {field.name} differs from the rest", _EVERY_ROW, lone
