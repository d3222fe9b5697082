"""Watch one training step at a time: keep its starting state, check its results, and undo it."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fastnan.incident import Damage, Trigger
from fastnan.tensors import finite
from fastnan.tensors.ranks import Ranks
from fastnan.tensors.snapshot import BufferChange, ModuleList, Snapshot
from fastnan.tensors.torch_internals import as_plain_tensors

_GRADIENT_LIMIT = finite.overflow_limit(torch.float32)


class Reading(NamedTuple):
    """The few numbers that one sync brings back, averaged over the ranks."""

    loss: float
    grad_norm: float  # unscaled
    scale: float
    alarm: bool


@dataclass(frozen=True)
class Finding:
    """What a close look found wrong."""

    trigger: Trigger
    loss: float | None = None
    components: dict[str, float] = field(default_factory=dict)
    parameters: tuple[Damage, ...] = ()
    buffers: tuple[Damage, ...] = ()


class Losses(NamedTuple):
    """A step's losses, before any loss scaling."""

    reported: Tensor
    differentiated: Tensor
    components: Mapping[str, Tensor]


class StepWatch:
    """Lists a model's parts once, then serves step after step."""

    def __init__(self, roots: Sequence[nn.Module], optimized: Iterable[Tensor]) -> None:
        self._gradients: list[Tensor | None] = []
        self._pending: dict[Tensor, Tensor] = {}
        self.list_parts(roots, optimized)
        self._intended_infs = {
            name: finite.count_nonfinite(weight)[1] for name, weight in self._odd_weights()
        }

    def list_parts(
        self, roots: Sequence[nn.Module], optimized: Iterable[Tensor], others: Sequence[object] = ()
    ) -> None:
        """List the modules and parameters to watch, and other objects whose attributes to keep."""
        self.modules = ModuleList(*roots, others=others)
        optimized = list(optimized)
        names: dict[Tensor, str] = {}
        for root in roots:
            for name, parameter in root.named_parameters():
                names.setdefault(parameter, name)
        for index, tensor in enumerate(optimized):
            names.setdefault(tensor, f"optimizer parameter {index}")
        self.parameters = list(names)
        self.devices = {parameter.device for parameter in names}
        self._names = list(names.values())
        # No optimizer clears these gradients, so they are always pending.
        self._never_cleared = names.keys() - set(optimized)
        self._snapshot = Snapshot(self.modules)
        self._masks = self._odd_buffers()

    def begin(self, gradients_pending: bool) -> None:
        """Keep what the coming step may change. Cleared gradients need no copy."""
        self._snapshot = Snapshot(self.modules)
        self._gradients = [parameter.grad for parameter in self.parameters]
        to_copy = self.parameters if gradients_pending else self._never_cleared
        self._pending = {
            p: p.grad.detach().clone() for p in to_copy if p.requires_grad and p.grad is not None
        }

    def undo(self) -> None:
        """Put back buffers, attributes and gradients."""
        self._snapshot.restore()
        with torch.no_grad():
            for parameter, gradient in zip(self.parameters, self._gradients, strict=True):
                if gradient is not None and parameter in self._pending:
                    gradient.copy_(self._pending[parameter])
                elif gradient is not None and parameter.requires_grad:
                    gradient.zero_()
                parameter.grad = gradient

    @contextmanager
    def at_start(self) -> Iterator[None]:
        """Visit the buffers and attributes that the step began with, then carry on as if never away."""
        present = Snapshot(self.modules)
        self._snapshot.restore()
        try:
            yield
        finally:
            present.restore()

    def read(self, losses: Losses, scale: Tensor, ranks: Ranks) -> Reading:
        """The fast pass: one host sync, and one collective under DDP."""
        with as_plain_tensors():
            loss, *others = map(_total, (losses.reported, losses.differentiated, *losses.components.values()))
            buffers = self.modules.bindings().floats
            if self._masks:
                changes = (change for change in self._snapshot.float_buffers() if change.name in self._masks)
                others += [torch.where(_newly_nonfinite(change).any(), math.inf, 0.0) for change in changes]
                buffers = {name: buffer for name, buffer in buffers.items() if name not in self._masks}
            gradients = [gradient for p in self.parameters if (gradient := p.grad) is not None]
            values = finite.stack_scalars(
                [loss, scale, *others, *finite.norms([*buffers.values(), *gradients])]
            )
            mean_loss, mean_scale, mean_rest, mean_squares = _fold(
                values, len(values) - len(gradients), ranks
            )
        grad_norm = math.sqrt(mean_squares) / mean_scale if mean_scale else math.nan
        calm = math.isfinite(mean_loss + mean_rest) and grad_norm < _GRADIENT_LIMIT
        return Reading(mean_loss, grad_norm, mean_scale, not calm)

    def look_closely(self, losses: Losses, scale: float) -> Finding | None:
        """Say what is wrong on this rank, or None after a false alarm."""
        with torch.no_grad(), as_plain_tensors():
            loss, differentiated = finite.as_number(losses.reported), finite.as_number(losses.differentiated)
            components = {name: finite.as_number(part) for name, part in losses.components.items()}
            buffers = tuple(filter(None, map(_buffer_damage, self._snapshot.float_buffers())))
            named = zip(self._names, self.parameters, strict=True)
            damage = (_gradient_damage(name, p.grad, scale) for name, p in named if p.grad is not None)
            gradients = tuple(filter(None, damage))
        trigger: Trigger
        if not (math.isfinite(loss) and math.isfinite(differentiated)):
            # A regulariser added by a callback reaches only the loss that is differentiated.
            trigger, loss = "loss", differentiated if math.isfinite(loss) else loss
        elif not all(map(math.isfinite, components.values())):
            trigger = "component"
        elif buffers:
            trigger = "buffer"
        elif gradients:
            trigger = "gradient" if any(g.nan_count or g.inf_count for g in gradients) else "huge_gradient"
        else:
            self._masks |= self._odd_buffers()
            return None
        return Finding(trigger, loss, components, gradients, buffers)

    def broken_weights(self) -> tuple[Damage, ...]:
        """The weights that hold a NaN, or more infinities than they began with."""
        damage = (Damage(name, *finite.count_nonfinite(weight)) for name, weight in self._odd_weights())
        return tuple(d for d in damage if d.nan_count or d.inf_count > self._intended_infs.get(d.name, 0))

    def adopt_gradients(self) -> bool:
        """Say if gradients are pending from before the fit. Drop non-finite ones, which fail every batch."""
        owners = [parameter for parameter in self.parameters if parameter.grad is not None]
        sizes = finite.read_norms([parameter.grad for parameter in owners if parameter.grad is not None])
        for parameter, size in zip(owners, sizes, strict=True):
            if (
                not math.isfinite(size)
                and parameter.grad is not None
                and any(finite.count_nonfinite(parameter.grad))
            ):
                parameter.grad = None
        return any(sizes)

    def _odd_weights(self) -> list[tuple[str, Tensor]]:
        named = zip(self._names, self.parameters, strict=True)
        return finite.suspects([(name, weight) for name, weight in named if not is_lazy(weight)])

    def _odd_buffers(self) -> set[str]:
        """Name the buffers whose norm says nothing, so that they are compared element by element."""
        named = [(change.name, change.now) for change in self._snapshot.float_buffers()]
        return {name for name, _ in finite.suspects(named)}


def _gradient_damage(name: str, gradient: Tensor, scale: float = 1.0) -> Damage | None:
    """Describe a gradient that is non-finite, or so large, once unscaled, that its square overflows."""
    values = finite.stored_values(gradient)
    if not values.numel() or float(values.abs().max()) < scale * finite.overflow_limit(values.dtype):
        return None
    return Damage(
        name,
        *finite.count_nonfinite(values),
        grad_norm=finite.exact_norm(values) / scale if scale else math.nan,
    )


def _total(loss: Tensor) -> Tensor:
    return loss.detach().sum() if loss.ndim else loss.detach()


def _fold(values: Tensor, first_gradient: int, ranks: Ranks) -> list[float]:
    """Reduce to the loss, the scale, the sum of the rest, and the gradients' sum of squares."""
    if ranks.count == 1:  # the host is quicker than six more small operations
        read = values.tolist()
        return [read[0], read[1], sum(read[2:first_gradient]), sum(x * x for x in read[first_gradient:])]
    # The ranks may hold different numbers of tensors, so they fold before they meet.
    values = values.detach().float()
    rest, squares = values[2:first_gradient].sum(), values[first_gradient:].square().sum()
    return ranks.mean(torch.stack([values[0], values[1], rest, squares]))


def _newly_nonfinite(change: BufferChange) -> Tensor:
    now = finite.stored_values(change.now)
    if change.before is None or change.before.shape != change.now.shape:
        return now.isnan() | now.isposinf()  # a fresh buffer's -inf is a mask
    before = finite.stored_values(change.before).to(now.device)
    new = ~now.isfinite() & (now != before) & ~(now.isnan() & before.isnan())
    # A mask fills a blank buffer, holds only zeros, or leaves the rest alone; a running statistic does not.
    was_blank = (before == before.flatten()[:1]).all() & (now.isfinite() | now.isneginf()).all()
    is_mask = now.isfinite().any() & (was_blank | (now.isneginf() | (now == 0) | (now == before)).all())
    return new & ~is_mask


def _buffer_damage(change: BufferChange) -> Damage | None:
    return (
        Damage(change.name, *finite.count_nonfinite(change.now)) if _newly_nonfinite(change).any() else None
    )
