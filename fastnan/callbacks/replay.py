"""Run a Learner's batch again, as a plain step that the diagnosis can use."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from fastai.callback.core import Callback, CancelBackwardException
from fastai.callback.fp16 import MixedPrecision, NonNativeMixedPrecision
from fastai.callback.mixup import MixHandler
from fastai.learner import Learner
from torch import Tensor, nn

from fastnan.callbacks import advice, items
from fastnan.callbacks.base import TrainingCallback
from fastnan.callbacks.neighbours import find
from fastnan.callbacks.parts import components_of, stateful_loss, watched_roots
from fastnan.diagnosis import fails, investigate
from fastnan.diagnosis.record import Diagnosis
from fastnan.incident import Incident, Trigger
from fastnan.incident_file import save_incident
from fastnan.settings import Settings
from fastnan.tensors.nested import batch_size, map_tensors, nonfinite_rows
from fastnan.tensors.randomness import RandomRecorder, RandomState, generator_rewinds, random_state_kept
from fastnan.tensors.snapshot import Attributes
from fastnan.tensors.torch_internals import as_plain_tensors
from fastnan.tensors.values import remade


def _copy(tensor: Tensor) -> Tensor:
    # fastai's own `clone` drops the metadata of its subclasses.
    return tensor.clone() if type(tensor) is Tensor and not tensor.requires_grad else remade(tensor)


class BatchReplay:
    """What a replay of the current batch needs, kept as the batch goes by."""

    def __init__(self, learn: Learner, settings: Settings, devices: set[torch.device]) -> None:
        self._learn, self._settings, self._devices = learn, settings, devices
        self._kinds = {device.type for device in devices}
        self._mixed = bool(find(learn, MixHandler))
        self._unmixed: tuple[Any, ...] = ()
        self._autocast: dict[str, torch.dtype] = {}
        self._recorder = RandomRecorder()
        self._random_state: RandomState | None = None
        self.batch: tuple[Any, ...] = ()
        self.n_inputs = 0

    def before_callbacks(self) -> None:
        """Keep the batch as loaded, where MixUp is about to spread one bad row over two."""
        if self._mixed:
            self._unmixed = self._keep_batch()

    def before_forward(self) -> None:
        """Keep the batch and the conditions that the model is about to see."""
        self.batch, self.n_inputs = self._keep_batch(), len(self._learn.xb)
        if self._settings.diagnose:
            self._random_state = self._recorder.capture(self._devices)
            self._autocast = {
                k: torch.get_autocast_dtype(k) for k in self._kinds if torch.is_autocast_enabled(k)
            }

    def _keep_batch(self) -> tuple[Any, ...]:
        batch = (*self._learn.xb, *self._learn.yb)
        # The step may change the batch in place.
        return map_tensors(_copy, batch) if self._settings.diagnose else batch

    def samples(self, diagnosis: Diagnosis | None) -> tuple[tuple[Any, ...], list[int]]:
        """The batch that shows the fault best, and its rows at fault."""
        if diagnosis is None or diagnosis.phase in ("input", "target"):
            # Once rows have been dropped, the loaded batch no longer lines up with this one.
            batch = self._unmixed if batch_size(self._unmixed) == self.n_rows > 0 else self.batch
            rows = nonfinite_rows(batch, batch_size(batch))
            if diagnosis is None:
                return batch, rows
            if batch is self._unmixed and (blamed := [row for row in rows if row in diagnosis.rows]):
                return batch, blamed
        return self.batch, list(diagnosis.rows)

    @property
    def n_rows(self) -> int:
        """The batch size."""
        return batch_size(self.batch)

    def is_dirty(self) -> bool:
        """Does the batch hold a NaN or inf?"""
        return bool(nonfinite_rows(self.batch, self.n_rows))

    def diagnose(self, trigger: Trigger) -> tuple[Diagnosis | None, str | None]:
        """Return a diagnosis, or the reason why there is none."""
        model, *also = watched_roots(self._learn)
        step = self._components_step if trigger == "component" else self._step
        try:
            with self._rewound():
                diagnosis = investigate(
                    model, step, self.batch, n_inputs=self.n_inputs, also=also, thorough=True
                )
        except Exception as error:  # a failed explanation must never cost the run
            what = (
                "ran out of memory" if isinstance(error, torch.OutOfMemoryError | MemoryError) else "failed"
            )
            detail = str(error).strip().partition("\n")[0]
            return None, f"no diagnosis: the replay {what} ({type(error).__name__}: {detail})"
        if diagnosis is None:
            return None, (
                "no diagnosis: the failure did not reproduce in a replay, which points to "
                "non-determinism, hardware, another callback, or state kept outside the model"
            )
        return self._with_items(diagnosis), None

    def fails(self, loss_scale: float = 1.0) -> bool | None:
        """Does a plain replay fail too? None if that cannot be told."""
        if not self._settings.diagnose:
            return None
        model, *also = watched_roots(self._learn)
        try:
            with self._rewound():
                return fails(model, lambda *args: loss_scale * self._step(*args), self.batch, also=also)
        except Exception:
            return None

    def save(self, directory: Any, incident: Incident, rank: int) -> Path:
        """Write an incident file."""
        assert self._random_state is not None
        model, *also = watched_roots(self._learn)
        return save_incident(
            directory,
            incident,
            model=model,
            batch=self.batch,
            n_inputs=self.n_inputs,
            random_state=self._random_state,
            rank=rank,
            also=also,
            autocast=next(iter(self._autocast.values()), None),
        )

    @contextmanager
    def _rewound(self) -> Iterator[None]:
        """Rewind the random streams for the replay only: a NaN born of a draw would return on every batch."""
        assert self._random_state is not None
        with random_state_kept(self._devices):
            self._random_state.restore()
            yield

    def _step(self, model: nn.Module, batch: tuple[Any, ...]) -> Any:
        with self._forward(model, batch):
            return self._learn.loss_grad

    def _components_step(self, model: nn.Module, batch: tuple[Any, ...]) -> Any:
        with self._forward(model, batch):
            return {name: part.sum() for name, part in components_of(self._learn, self._settings).items()}

    @contextmanager
    def _forward(self, model: nn.Module, batch: tuple[Any, ...]) -> Iterator[None]:
        """Go from the batch to the loss as fastai does, then put the Learner, callbacks and loss back."""
        learn = self._learn
        callbacks = [cb for cb in learn.cbs.sorted("order") if not isinstance(cb, TrainingCallback)]
        # Autocast is set up here, and the replay is not scaled.
        unscaled = [cb for cb in callbacks if not isinstance(cb, MixedPrecision | NonNativeMixedPrecision)]
        owners = [*callbacks, *stateful_loss(learn)]
        with ExitStack() as undo:
            undo.callback(Attributes(shallow=[learn, *owners], deep=owners).restore)
            for rewind in generator_rewinds(owners):
                undo.callback(rewind)
            learn.model = model
            learn.xb, learn.yb = tuple(batch[: self.n_inputs]), tuple(batch[self.n_inputs :])
            with _autocasting(self._autocast):
                learn.pred = model(*learn.xb)
                _fire(callbacks, "after_pred")
                if len(learn.yb):  # a callback may supply the loss instead
                    learn.loss_grad = learn.loss_func(learn.pred, *learn.yb)
                    learn.loss = learn.loss_grad.clone()
                _fire(unscaled, "after_loss")
            with suppress(CancelBackwardException):
                _fire(unscaled, "before_backward")
            yield

    def _with_items(self, diagnosis: Diagnosis) -> Diagnosis:
        learn = self._learn
        batch, rows = self.samples(diagnosis)
        # A blended row stands for two items, and which of them is at fault is not known.
        blended = self._mixed and batch is self.batch
        indices = None if blended else items.batch_items(learn.dl, learn.iter, batch_size(batch))
        known = tuple(indices[row] for row in rows) if indices else ()
        diagnosis = replace(diagnosis, rows=tuple(rows), items=known)
        return advice.for_table(diagnosis, self._bad_columns(diagnosis), self.n_rows)

    def _bad_columns(self, diagnosis: Diagnosis) -> tuple[str, ...]:
        parts = {"input": range(self.n_inputs), "target": range(self.n_inputs, len(self.batch))}
        columns: list[str] = []
        with as_plain_tensors():
            for part in parts.get(diagnosis.phase, ()):
                tensor = self.batch[part]
                if isinstance(tensor, Tensor) and (names := items.column_names(self._learn.dl, part, tensor)):
                    bad = ~tensor.isfinite().reshape(len(tensor), -1).all(0)
                    columns += [name for name, flag in zip(names, bad.tolist(), strict=True) if flag]
        return tuple(columns)


def _fire(callbacks: list[Callback], event: str) -> None:
    for callback in callbacks:
        callback(event)


@contextmanager
def _autocasting(dtypes: dict[str, torch.dtype]) -> Iterator[None]:
    with ExitStack() as stack:
        for kind, dtype in dtypes.items():
            stack.enter_context(torch.autocast(kind, dtype))
        depth = _autocast_depth()
        try:
            yield
        finally:
            # A user's own precision callback leaves autocast in `after_loss`, though here it never entered.
            for _ in range(depth - _autocast_depth()):
                torch.autocast_increment_nesting()


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return int(torch.autocast_decrement_nesting())
