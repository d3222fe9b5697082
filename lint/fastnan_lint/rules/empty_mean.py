from fastnan_lint.analysis import relations
from fastnan_lint.analysis.value import Step
from fastnan_lint.analysis.wording import operand_text
from fastnan_lint.catalogue import Code
from fastnan_lint.rules.rule import Problem, rule


@rule(
    Code.EMPTY_MEAN,
    "empty-mean",
    {"mean", "median", "mse_loss"},
    summary="Mean of a selection that may be empty",
    explanation="""
        A mask that selects nothing leaves an empty tensor, whose mean is NaN. A batch with no positive
        sample does that.
    """,
    bad="""
        def positive_loss(losses, target):
            return losses[target > 0].mean()

        result = positive_loss(torch.tensor([1.0, 2.0], requires_grad=True), torch.zeros(2))
    """,
    good="""
        def positive_loss(losses, target):
            positive = target > 0
            return losses[positive].sum() / positive.sum().clamp(min=1)

        result = positive_loss(torch.tensor([1.0, 2.0], requires_grad=True), torch.zeros(2))
    """,
    strict_only=True,
)
def empty_mean(step: Step) -> Problem | None:
    is_loss = step.name == "mse_loss"  # the table's name for every built-in loss
    reduction = step.keywords.get("reduction")
    if reduction is not None and reduction.ref != "mean":
        return None
    axis = None if is_loss else step.arg(1, "dim", "axis")
    if not step.args[0].selection or (axis is not None and axis.range.constant != 0):
        return None
    if (step.count is not None and not step.count.zero) or relations.is_patched(step):
        return None
    what = (
        f"{'mean loss' if is_loss else step.name} of {operand_text(step)} is NaN if the mask selects nothing"
    )
    return Problem(what, None, "check the mask first, or divide the sum by a clamped count")
