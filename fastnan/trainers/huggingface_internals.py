"""The habits of the Hugging Face Trainer that fastnan leans on. Its tests fail when one changes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.overrides import TorchFunctionMode
from transformers import EarlyStoppingCallback, Trainer

from fastnan.diagnosis.record import Diagnosis
from fastnan.diagnosis.replay.replayer import Step
from fastnan.guard.support import refuse
from fastnan.tensors.patching import shadow, shadowed
from fastnan.tensors.snapshot import Attributes

_SUPPORTED = (
    "NO",
    "MULTI_CPU",
    "MULTI_GPU",
    "MULTI_XPU",
    "MULTI_NPU",
    "MULTI_MLU",
    "MULTI_MUSA",
    "MULTI_HPU",
)
_FOLLOW_THE_METRIC = (Trainer, EarlyStoppingCallback, ReduceLROnPlateau)
_NAMES = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron"}


def refuse_unsupported_arguments(trainer: Any) -> None:
    """Refuse every way of spreading a model but DDP."""
    kind = trainer.accelerator.distributed_type.value
    kind = "DEEPSPEED" if trainer.args.deepspeed or trainer.is_deepspeed_enabled else kind
    kind = "FSDP" if trainer.args.fsdp or trainer.is_fsdp_enabled else kind
    if kind not in _SUPPORTED:
        refuse(
            f"{_NAMES.get(kind, kind)} under the Trainer",
            "only one device and DDP are; Guard takes fully_shard",
        )


def batches_done(trainer: Any, loader: Any) -> int:
    """How many of this epoch's batches a resumed fit passes over."""
    if trainer.args.ignore_data_skip or not (share := ((trainer.state.epoch or 0) + 1e-9) % 1) > 1e-6:
        return 0
    try:
        return round(share * len(loader))
    except TypeError:
        return 0


def trackers(trainer: Any) -> list[tuple[type, str]]:
    """The Trainer, its early stopping and a plateau schedule all follow one metric."""
    if (name := trainer.args.metric_for_best_model) is None:
        return []
    followers = (trainer, trainer.lr_scheduler, *trainer.callback_handler.callbacks)
    kinds = (type(one) for one in followers if isinstance(one, _FOLLOW_THE_METRIC))
    return [(kind, f"eval_{name.removeprefix('eval_')}") for kind in kinds]


def stop(trainer: Any, undo: ExitStack, has_broken_weights: bool) -> None:
    """End the fit."""
    trainer.control.should_training_stop = True
    if has_broken_weights:  # a last checkpoint could push out a sound one
        undo.callback(shadow(trainer, "_save_checkpoint", lambda *arguments, **options: None))


def leave_out_next_step(trainer: Any) -> None:
    """Make the optimizer's next step do nothing."""

    def no_step(*arguments: Any, **options: Any) -> None:
        undo()
        # Clipping has unscaled the gradients, which the scaler allows only once between updates.
        if (scaler := trainer.accelerator.scaler) is not None and scaler.is_enabled():
            scaler.update(scaler.get_scale())

    undo = shadow(trainer.optimizer, "step", no_step)


class LoggedLosses:
    """The Trainer divides a sum of losses by its steps. A skipped batch adds 0, so it must not count."""

    def __init__(self, show_skipped: bool) -> None:
        self._show_skipped = show_skipped
        self._counts = {"loss": [0, 0], "train_loss": [0, 0]}  # healthy and skipped batches
        self._held: list[Callable[[], Any]] | None = None

    def begin_batch(self) -> None:
        """Hold back what a subclass logs in its step, until the batch is known to be sound."""
        self._held = []

    def end_batch(self, is_skipped: bool) -> None:
        """Count the batch, and pass its logs on or drop them."""
        held, self._held = self._held, None
        for log in held if held and not is_skipped else ():
            log()
        for counts in self._counts.values():
            counts[is_skipped] += 1

    def log(self, run: Callable[..., Any], logs: dict[str, Any], *arguments: Any, **options: Any) -> Any:
        """Correct a record of training, and add the count of skips."""
        if self._held is not None:
            return self._held.append(partial(run, logs, *arguments, **options))
        n_skipped = self._counts["train_loss"][1]
        for name in self._counts.keys() & logs.keys():
            healthy, skipped = self._counts[name]
            if skipped and healthy:
                logs[name] *= (healthy + skipped) / healthy
            elif skipped and name == "loss":
                del logs[name]
            if skipped and logs.get("grad_norm") == 0:  # of a step that was left out
                del logs["grad_norm"]
            if n_skipped or self._show_skipped:
                logs["skipped_batches"] = n_skipped
            self._counts["loss"] = [0, 0]
        return run(logs, *arguments, **options)


def with_ignored_targets(arguments: Sequence[Any], diagnosis: Diagnosis, n_rows: int) -> Diagnosis:
    """The Trainer counts the targets before the step, so a replay cannot see why it divides by 0."""
    count = next(iter(arguments), None)
    is_trainers = (
        "num_items" in (diagnosis.source or "") or "transformers" in Path(diagnosis.file or "").parts
    )
    if diagnosis.op != "div" or not is_trainers or count is None or count != 0:
        return diagnosis
    return replace(
        diagnosis,
        origin="every label of this step is -100 (ignored), so the Trainer's num_items_in_batch is 0",
        hint="filter out the examples with no label left, as when truncation cuts off the whole answer",
        rows=tuple(range(n_rows)),
        rule=None,
        fix_tried=False,
    )


def with_ignored_labels(inputs: Any, diagnosis: Diagnosis, n_rows: int) -> Diagnosis:
    """The same for a validation batch, whose count the Trainer does not pass on."""
    labels = inputs.get("labels") if isinstance(inputs, Mapping) else None
    return with_ignored_targets(
        [(labels != -100).sum()] if isinstance(labels, Tensor) else [], diagnosis, n_rows
    )


class _AtBackward(BaseException):
    """Carries the loss out of a step, past any handler of the user's."""


def _stop(loss: Tensor, *arguments: Any, **options: Any) -> None:
    raise _AtBackward(loss)


class _StopAtBackward(TorchFunctionMode):
    """For a subclass that calls `backward` itself."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _stop(*args) if func is Tensor.backward else func(*args, **(kwargs or {}))


@contextmanager
def _without_trace(trainer: Any) -> Iterator[None]:
    """A subclass may count steps or collect metrics in its attributes."""
    attributes = Attributes(shallow=[trainer], deep=[trainer])
    try:
        with shadowed(trainer, "log", lambda *arguments, **options: None):
            yield
    finally:
        attributes.restore()


def replay_of(
    trainer: Any, training_step: Callable[..., Any], rest: Sequence[Any], options: Mapping[str, Any]
) -> Step:
    """A step that runs any subclass's `training_step` as far as its backward pass."""

    def step(model: Any, inputs: Any) -> Any:
        try:
            with _without_trace(trainer), shadowed(trainer.accelerator, "backward", _stop), _StopAtBackward():
                return training_step(model, inputs, *rest, **options)
        except _AtBackward as reached:
            return reached.args[0]

    return step


def evaluation_replay_of(
    trainer: Any, prediction_step: Callable[..., Any]
) -> Callable[[Any, Any], dict[str, Any]]:
    """A step that gives a validation batch's loss again."""

    def step(model: Any, inputs: Any) -> dict[str, Any]:
        with _without_trace(trainer):
            return {"loss": prediction_step(model, inputs, True)[0]}

    return step
