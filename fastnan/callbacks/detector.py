"""`NanDetectorCallback`: `NanDetector` for a Learner."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from fastnan.callbacks.base import TrainingCallback
from fastnan.callbacks.fastai_internals import is_inferring, unwrap_batches, wrap_batches
from fastnan.detector import Ignored, NanDetector, Sighting
from fastnan.settings import require_flags
from fastnan.tensors.ranks import bare


@dataclass
class _State:
    options: tuple[bool, bool, Ignored | Iterable[Ignored]]
    detector: NanDetector | None = None
    norms_logged: bool = False


class NanDetectorCallback(TrainingCallback):
    """Watch every module's outputs and gradients during a fit, alone or beside `NanGuard`."""

    order = -1001  # ahead of the guard, which clears the gradients of a bad batch

    def __init__(
        self,
        forward: bool = True,  # Watch outputs
        backward: bool = True,  # Watch gradients
        ignore: Ignored
        | Iterable[Ignored] = (),  # Names, modules or classes to pass over, with their children
    ) -> None:
        require_flags(forward=forward, backward=backward)
        self._detector_state = _State((forward, backward, ignore))

    @property
    def first(self) -> Sighting | None:
        """The first non-finite output or gradient of the latest fit."""
        detector = self._detector_state.detector
        return None if detector is None else detector.first

    @property
    def first_forward(self) -> Sighting | None:
        """The first non-finite output."""
        detector = self._detector_state.detector
        return None if detector is None else detector.first_forward

    @property
    def first_backward(self) -> Sighting | None:
        """The first non-finite gradient."""
        detector = self._detector_state.detector
        return None if detector is None else detector.first_backward

    def reset(self) -> None:
        """Forget what was seen, and keep watching."""
        self._detector_state.norms_logged = False
        if self._detector_state.detector is not None:
            self._detector_state.detector.reset()

    def before_train(self) -> None:
        state = self._detector_state
        if self.learn.train_iter == 0:
            state.detector, state.norms_logged = NanDetector(bare(self.learn.model), *state.options), False
        wrap_batches(self.learn, self._run_batch)

    def after_backward(self) -> None:
        state = self._detector_state
        if state.detector is not None:
            state.detector._detach()  # so that the guard's replay goes unwatched
            state.norms_logged = state.norms_logged or state.detector._log_gradient_norms()

    def after_fit(self) -> None:
        if not is_inferring(self.learn):
            self._let_go()

    def _run_batch(self, run: Callable[[], None]) -> None:
        """Hooks last for one batch, so that no exception can leave one behind."""
        detector = self._detector_state.detector
        assert detector is not None
        detector._attach()
        try:
            run()
        finally:
            detector._detach()

    def _let_go(self) -> None:
        unwrap_batches(self.learn, self._run_batch)
