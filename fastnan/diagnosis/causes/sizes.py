"""Why values were too large: the data, the initialisation, or what the run did to the weights."""

from dataclasses import replace

from fastnan.diagnosis.causes.evidence import UNKNOWN, Cause
from fastnan.diagnosis.causes.misuse import misused_loss
from fastnan.diagnosis.causes.scene import Scene
from fastnan.diagnosis.outliers import HUGE_DATA_HINT, is_mask, outliers_in
from fastnan.diagnosis.run import DIVERGED_GROWTH, RunSoFar
from fastnan.diagnosis.tracing.origins import Stored
from fastnan.tensors.values import magnitude, real

# Sizes that no sane weight or input has, and smaller ones that are suspect once something has overflowed.
ABSURD, _SUSPECT = 1e6, 1e3
_UNSCALED = 50
_OUTLIER_RATIO = 30
# Weights that compound, as a recurrent layer's do, can overflow well before they have grown a hundredfold.
_NOTABLE_GROWTH = 2


def with_root_of_size(cause: Cause, scene: Scene, behind: list[Stored], is_about_size: bool) -> Cause:
    """Add what made the values large, if that can be seen. `behind` are the tensors that they came from."""
    run = scene.run
    if run and run.steps and is_about_size and run.has_diverged():
        return _diverged(cause, scene, run)
    own = {(stored.holder, stored.name) for stored in behind}
    tensors = [s for s in scene.stored if (s.holder, s.name) in own and not is_mask(s.values)]
    if is_about_size and (found := next(outliers_in(tensors, scene.layout, _OUTLIER_RATIO), None)):
        text = found.describe(scene.layout.side(found.stored.path))
        size = magnitude(found.stored.values)
        if size >= ABSURD:
            cause = _noting(cause, f"{scene.name(found.stored)} is absurdly large, up to {size:.3g}")
        if not cause.is_overflow:  # the operation's own root is still worth knowing
            outlier = f"{scene.name(found.stored)} holds an outlier of size {size:.3g}"
            return replace(cause, origin=f"{cause.origin}; {outlier}" if cause.origin else text)
        return replace(cause, origin=text, hint=_before(HUGE_DATA_HINT, cause))
    # A buffer may be a table of large constants, such as a mask.
    candidates = [s for s in tensors if s.holder in ("batch", "parameter")]
    largest = max(candidates, key=lambda stored: magnitude(stored.values), default=None)
    limit = _SUSPECT if cause.is_overflow else ABSURD
    if largest and is_about_size and magnitude(largest.values) >= limit:
        return too_large(largest, scene, cause)
    if run and run.steps and cause.is_overflow and cause.origin is None:
        has_weights = any(stored.holder == "parameter" for stored in behind)
        if has_weights and (run.spike or run.growth() >= _NOTABLE_GROWTH):
            return _diverged(cause, scene, run, is_sure=False)
    return cause


def too_large(stored: Stored, scene: Scene, cause: Cause | None = None) -> Cause:
    """Explain a tensor that was huge before the step began."""
    size, run, past = magnitude(stored.values), scene.run, scene.past_of(stored)
    is_absurd = stored.holder == "batch" and size >= ABSURD
    fact = f"{scene.name(stored)} {'is absurdly large, up to' if is_absurd else 'reaches'} {size:.3g}"
    whole = _noting(cause, fact) if cause else Cause(fact)
    if run and run.steps and run.has_diverged():
        return _diverged(whole, scene, run)
    if stored.holder == "batch":
        return replace(
            whole, origin=fact if cause else None, hint=_before(HUGE_DATA_HINT, cause), remedy=None
        )
    check = f"check how {stored.name} is initialised or loaded: torch.empty leaves whatever was in memory"
    if run and (not run.steps or (past and past.start.size * DIVERGED_GROWTH > size)):
        when = "has been about as large since the start of the fit" if run.steps else "no step has been taken"
        return replace(whole, origin=f"{fact}, and {when}", hint=check, remedy=None)
    hint = f"{check}; if it grew in training, lower the learning rate or clip gradients"
    return replace(whole, origin=fact, hint=hint, remedy=None)


def _diverged(cause: Cause, scene: Scene, run: RunSoFar, is_sure: bool = True) -> Cause:
    slot, factor = run.fastest_growing()
    fastest = next((stored for stored in scene.stored if (stored.module, stored.slot) == slot), None)
    past = fastest and scene.past_of(fastest)
    epoch = (
        f" (a hundredfold by epoch {past.first_epoch['grown']})"
        if past and "grown" in past.first_epoch
        else ""
    )
    grown = f"{fastest.name if fastest else 'they'} grew {factor:.3g}-fold in {run.steps} steps{epoch}"
    grown = f"the weights have diverged: {grown}" if is_sure else f"the weights have changed: {grown}"
    rollback = "" if run.can_roll_back else f"; {run.rollback_call} goes back to sound weights"
    if misuse := misused_loss(scene):
        origin, hint = f"{misuse[0]}, so the loss has no minimum, and {grown}", misuse[1]
    elif run.spike:
        origin = f"the gradient spiked at {run.spike}, and {grown}"
        hint = f'look at the data of {run.spike}; spikes="skip" leaves such a batch out{rollback}'
    elif unscaled := _unscaled(scene):
        size = magnitude(unscaled.values)
        origin = f"{scene.name(unscaled)} is not normalised, reaching {size:.3g}, and {grown}"
        hint = f"scale {unscaled.name} to about 1, or else lower the learning rate{rollback}"
    else:
        origin, hint = grown, f"lower the learning rate or clip gradients{rollback}"
    if is_sure:
        return replace(cause, origin=origin, hint=hint, remedy=None, rule=None, spares_rows=True)
    return replace(cause, origin=origin, hint=_before(hint, cause))


def _unscaled(scene: Scene) -> Stored | None:
    """Return the batch's tensor that has the largest typical values, in any column, if those are large."""
    sizes = {}
    for index, stored in enumerate(scene.stored):
        if stored.holder == "batch" and stored.values.numel() and not is_mask(stored.values):
            values = real(stored.values).abs().nan_to_num(0.0, 0.0).float()
            sizes[index] = float(values.median(0).values.max() if values.ndim == 2 else values.median())
    index = max(sizes, key=sizes.__getitem__, default=0)
    return scene.stored[index] if sizes.get(index, 0) >= _UNSCALED else None


def _noting(cause: Cause, fact: str) -> Cause:
    is_unknown = cause.text == UNKNOWN.text
    return replace(cause, text=f"{'it returned non-finite values' if is_unknown else cause.text}; {fact}")


def _before(hint: str, cause: Cause | None) -> str:
    return f"{hint}; otherwise {cause.hint}" if cause and cause.hint and cause.rule else hint
