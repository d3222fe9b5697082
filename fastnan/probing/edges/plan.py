"""Gather the situations for one step, and pack them into as few batches as their rows allow."""

from collections.abc import Iterable

import torch

from fastnan.probing.data.fields import Field, Fields
from fastnan.probing.edges import training
from fastnan.probing.edges.batches import whole_batches
from fastnan.probing.edges.edge import Situation
from fastnan.probing.edges.recipes import recipes_for
from fastnan.probing.edges.samples import Samples
from fastnan.probing.surveying.survey import Survey


def plan(fields: Fields, survey: Survey, names: training.Names) -> list[Situation]:
    """List every situation worth a trial, the most ordinary first."""
    varied = [field for field in fields.all if _varies(field)]
    recipes = {field: recipes_for(field, survey.markers.get(field, {})) for field in varied}
    samples = Samples(fields, recipes)
    situations = [
        *samples.alone(),
        *samples.repeated(),
        *samples.together(),
        *whole_batches(fields, recipes),
        *training.exact_fits(survey),
        *training.constant_fits(varied, survey),
        *training.saturated_layers(survey, names),
        *training.confident_at_edges(survey, names, recipes, samples),
        *samples.outliers(survey),
    ]
    return sorted(situations, key=lambda situation: situation.family.rarity)


def _varies(field: Field) -> bool:
    """Tell data from the batch's scaffolding: a causal mask, or which graph each node belongs to."""
    values = field.values
    if field.has_rows or field.domain.kind not in ("mask", "whole"):
        return True
    if values.ndim == 1:
        return bool((values.float().diff() < 0).any())
    return field.domain.kind != "mask" or values.shape[-1] != values.shape[-2] or not _is_banded(values)


def _is_banded(matrix: torch.Tensor) -> bool:
    return torch.equal(matrix[..., 1:, 1:], matrix[..., :-1, :-1])


def packed(situations: Iterable[Situation]) -> list[list[Situation]]:
    """Share batches among situations of one family that change different rows, and agree on all else."""
    packs: list[list[Situation]] = []
    open_packs: dict[object, list[tuple[set[int], list[Situation]]]] = {}
    for situation in situations:
        rows, shared = set(situation.rows), tuple(edge for edge in situation.edges if not edge.rows)
        alike = open_packs.setdefault((situation.family, shared, situation.only_at), [])
        room = next((entry for entry in alike if rows and entry[0] and not entry[0] & rows), None)
        if room is None:
            alike.append(room := (set(), []))
            packs.append(room[1])
        room[0].update(rows)
        room[1].append(situation)
    return packs
