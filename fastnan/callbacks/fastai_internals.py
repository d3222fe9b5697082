"""Every private fastai name that fastnan uses. `test_fastai_internals.py` fails when one moves."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fastai.learner import Learner

_BATCH_METHOD = "_do_one_batch"


Around = Callable[[Callable[[], None]], None]


class _BatchWrapper:
    def __init__(self, learn: Learner) -> None:
        self.learn = learn
        self.layers: list[Around] = []
        self.replaced = vars(learn).get(_BATCH_METHOD)
        self.inner = getattr(learn, _BATCH_METHOD)

    def __call__(self) -> None:
        run = self.inner
        for around in self.layers:
            run = partial(around, run)
        run()

    def __reduce__(self) -> tuple[Any, ...]:
        # An interrupted fit leaves this behind. A copy or an export gets fastai's own method.
        return getattr, (self.learn, _BATCH_METHOD)


def wrap_batches(learn: Learner, around: Around) -> None:
    """Run each batch, from after `before_batch` to the step, as `around(run_batch)`.

    No event comes after every `before_batch`, and none sees an exception from the model.
    """
    if not isinstance(wrapper := vars(learn).get(_BATCH_METHOD), _BatchWrapper):
        wrapper = _BatchWrapper(learn)
        setattr(learn, _BATCH_METHOD, wrapper)
    if around not in wrapper.layers:
        wrapper.layers.append(around)


def unwrap_batches(learn: Learner, around: Around) -> None:
    """Undo `wrap_batches`, if it was called."""
    wrapper = vars(learn).get(_BATCH_METHOD)
    if isinstance(wrapper, _BatchWrapper) and around in wrapper.layers:
        wrapper.layers.remove(around)
        if not wrapper.layers:
            delattr(learn, _BATCH_METHOD)
            if wrapper.replaced is not None:
                setattr(learn, _BATCH_METHOD, wrapper.replaced)


def release_batch(learn: Learner) -> None:
    """Do what fastai does after the last `after_fit`."""
    learn._end_cleanup()


def epoch_order(dl: Any) -> Sequence[int] | None:
    """The dataset indices that `dl` is going through. `get_idxs()` would shuffle again."""
    order: Sequence[int] | None = vars(dl).get("_DataLoader__idxs")
    return order


def is_exporting() -> bool:
    """Is `Learner.export` among the callers?"""
    return _is_called_from("export")


def is_fitting() -> bool:
    """Is `Learner.fit` among the callers? No state says so, since an exception leaves it all behind."""
    return _is_called_from("fit")


def _is_called_from(method: str) -> bool:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == method and frame.f_globals.get("__name__") == Learner.__module__:
            return True
        frame = frame.f_back
    return False


def is_inferring(learn: Learner) -> bool:
    """Is this `validate`, `get_preds` or a relative? They fire `before_fit` too, but hold the lock."""
    return bool(learn.lock.locked())
