"""Situations that training brings: exact predictions, and saturated or dead layers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from fastnan.probing.data.fields import Field
from fastnan.probing.edges.batches import uniform_edge
from fastnan.probing.edges.edge import Drift, Edge, Family, Situation, Write, plain
from fastnan.probing.edges.recipes import Recipe
from fastnan.probing.edges.samples import Recipes, Samples, sample_edge
from fastnan.probing.surveying.flows import Layer
from fastnan.probing.surveying.survey import Survey

Change = Callable[[Tensor], Tensor]
Layers = Sequence[Layer]
Names = Mapping[nn.Parameter, str]

# In float32 a sigmoid is exactly 1 from 17 up, exp overflows from 89, and it is exactly 0 from -104 down.
_SHIFTS, _SPREADS = (20, 120), (30, 300)
# Whether an exact fit fails can hang on how it rounds, so several samples get one.
_EXACT_ROWS = 8
# Which way a prediction leans when it is right about a blank target, or a full one.
_RIGHT_ABOUT = {"low": "blank", "first": "blank", "high": "full"}


def exact_fits(survey: Survey) -> Iterator[Situation]:
    """Move each target to its prediction, and the prediction to its target."""
    for field, predictions in survey.predictions.items():
        for prediction in reversed(predictions):
            for sign, relation in ((1, "equals"), (-1, "is the opposite of")):
                values = field.domain.project(sign * field.by_row(prediction.values))
                if sign == -1 and not field.domain.structure("unit", "ball"):
                    continue
                for row in _rows_of(field)[:_EXACT_ROWS]:
                    recipe = Recipe(
                        f"{relation} its prediction", partial(Tensor.copy_, other=values[row % len(values)])
                    )
                    if edge := sample_edge(field, recipe, row):
                        yield Situation(Family.FIT, (edge,))
                if sign == 1 and not field.peers and field.domain.allows(values, field.values):
                    words = f"every sample's {field.name} equals its prediction"
                    yield Situation(Family.FIT, (Edge(words, (Write(field, slice(None), values),)),))


def _rows_of(field: Field) -> Sequence[int]:
    return [row for row, peer in field.peers.items() if peer is field] or range(len(field.values))


def constant_fits(fields: Sequence[Field], survey: Survey) -> Iterator[Situation]:
    """Where the target cannot take the prediction's values, or the prediction is made from it, both move."""
    if len(heads := survey.loss.last_layers) != 1:
        return
    (head,) = heads
    for field in fields:
        is_regressed = field.domain.kind in ("real", "whole") and field.stored.is_floating_point()
        if not is_regressed or field.stored.numel() != torch.Size(head.shape).numel():
            continue
        if any(
            field.domain.allows(field.by_row(p.values), field.values)
            for p in survey.predictions.get(field, ())
        ):
            continue
        level = 0.0 if head.bias is None else float(field.values.flatten()[0].nan_to_num().bfloat16())
        if field.domain.allows(torch.full_like(field.values, level), field.values):
            write = Write(field, slice(None), field.values.new_tensor(level))
            drifts = _drifts(head, torch.zeros_like, partial(torch.full_like, fill_value=level))
            words = f"every {field.name} and every prediction is {plain(level)}"
            yield Situation(Family.FIT, (Edge(words, (write,), drifts),))


def saturated_layers(survey: Survey, names: Names) -> Iterator[Situation]:
    """Kill the last ReLUs before the loss or a risky operation, and saturate the layers that feed them."""
    flows = [survey.loss, *(risk.flow for risk in survey.risks)]
    for rectified in filter(None, dict.fromkeys(flow.rectified for flow in flows)):
        last = max(rectified, key=lambda layer: layer.bit)
        drifts = tuple(drift for layer in rectified for drift in _killed(layer))
        yield Situation(
            Family.CONFIDENT, (Edge(f"the ReLU after {layer_name([last], names)} is dead", (), drifts),)
        )
    for layers in filter(None, dict.fromkeys(flow.last_layers for flow in flows)):
        for mild, strong in _leanings(layers, names, layers == survey.loss.last_layers).values():
            yield Situation(Family.CONFIDENT, (strong,), Situation(Family.CONFIDENT, (mild,)))


def confident_at_edges(
    survey: Survey, names: Names, recipes: Recipes, samples: Samples
) -> Iterator[Situation]:
    """A confident prediction for a target that is blank or full."""
    family = Family.CONFIDENT_TOGETHER
    extremes = [
        (field, recipe)
        for field in recipes
        for recipe in recipes[field]
        if recipe.key in ("blank", "full") and (field.is_target or field.domain.kind != "real")
    ]
    for leaning, (mild, strong) in _leanings(survey.loss.last_layers, names, True).items():
        edges = [
            situation.edges[0]
            for field, recipe in extremes
            for situation in samples.placed(family, [partial(sample_edge, field, recipe)])
        ]
        right = (pair for pair in extremes if pair[0].is_target and pair[1].key == _RIGHT_ABOUT.get(leaning))
        for edge in (*edges, *filter(None, (uniform_edge(*pair) for pair in right))):
            yield Situation(family, (edge, strong), Situation(family, (edge, mild)))


def _leanings(layers: Layers, names: Names, is_prediction: bool) -> dict[str, tuple[Edge, Edge]]:
    """Each way for some layers' outputs to saturate: far enough to round to 1, and to 0."""
    active = [layer for layer in layers if layer.size > 0]  # no factor wakes a layer that starts at 0
    biased = [layer for layer in layers if layer.bias is not None]
    classes = [layer for layer in biased if layer.bias is not None and layer.bias.numel() > 1]

    def edge(some: Layers, how: str, level: int, drifts: Iterator[Drift]) -> Edge:
        subject = "the prediction is confident" if is_prediction else f"{layer_name(some, names)} saturates"
        is_extreme = level not in (_SHIFTS[0], _SPREADS[0])
        return Edge(f"{subject}, with {how.format(level)}", drifts=tuple(drifts), is_extreme=is_extreme)

    ways: dict[str, tuple[Layers, str, tuple[int, int], Callable[[Layer, int], tuple[Drift, ...]]]] = {
        "spread": (active, "outputs as large as {}", _SPREADS, _spread),
        "high": (biased, "outputs above {}", _SHIFTS, partial(_shifted, slice(None), 1)),
        "low": (biased, "outputs below -{}", _SHIFTS, partial(_shifted, slice(None), -1)),
        "first": (classes, "the first class ahead by {}", _SHIFTS, partial(_shifted, 0, 1)),
    }
    leanings = {}
    for name, (some, how, levels, make) in ways.items():
        if some:
            mild, strong = (edge(some, how, n, (d for layer in some for d in make(layer, n))) for n in levels)
            leanings[name] = mild, strong
    return leanings


def _spread(layer: Layer, level: int) -> tuple[Drift, ...]:
    scale = partial(torch.mul, other=max(level / layer.size, 1))
    return _drifts(layer, scale, scale)


def _shifted(where: slice | int, sign: int, layer: Layer, level: int) -> tuple[Drift, ...]:
    def shift(bias: Tensor) -> Tensor:
        bias = bias.clone()
        bias[where] += sign * (level + 2 * layer.size)
        return bias

    return () if layer.bias is None else (Drift(layer.bias, shift),)


def _killed(layer: Layer) -> tuple[Drift, ...]:
    if layer.bias is None:
        return (Drift(layer.weight, torch.zeros_like),)
    return _shifted(slice(None), -1, layer, _SHIFTS[0])


def _drifts(layer: Layer, of_weight: Change, of_bias: Change) -> tuple[Drift, ...]:
    return (Drift(layer.weight, of_weight), *([] if layer.bias is None else [Drift(layer.bias, of_bias)]))


def layer_name(layers: Layers, names: Names) -> str:
    """Name the last of some layers."""
    name = names.get(layers[-1].weight, "weight").removesuffix("weight").rstrip(".")
    return f"layer {name}" if name else "the layer"
