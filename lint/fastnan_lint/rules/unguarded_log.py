from fastnan_lint.analysis import relations
from fastnan_lint.analysis.domains import LOGS, unhandled_breach
from fastnan_lint.analysis.value import Source, Step
from fastnan_lint.catalogue import Code
from fastnan_lint.rules.rule import Problem, problem_from, rule


@rule(
    Code.UNGUARDED_LOG,
    "unguarded-log",
    LOGS,
    summary="Log of a value that can be 0 or negative",
    explanation="""
        The log of 0 is -inf and the log of a negative number is NaN. Multiplying the -inf by 0, as an
        entropy does, gives NaN too. A log of a tensor about which nothing is known is reported by default.
    """,
    bad="""
        def entropy(p):
            return -(p * p.log()).sum()

        result = entropy(torch.tensor([0.0, 1.0], requires_grad=True))
    """,
    good="""
        def entropy(p):
            return -(p * p.clamp(min=1e-6).log()).sum()

        result = entropy(torch.tensor([0.0, 1.0], requires_grad=True))
    """,
)
def unguarded_log(step: Step) -> Problem | None:
    breach = unhandled_breach(step)
    if breach is None:
        return None
    if step.name == "log1p":
        return problem_from(breach, step, "log1p of", "clamp it above -1")
    problem = problem_from(breach, step, f"{step.name} of", "clamp it to a small positive minimum")
    # NumPy's log also serves for config scalars, so there the operand must be known to be an array.
    bare = breach.evidence is None and (step.library == "torch" or breach.operand.is_array)
    if bare and breach.operand.source is Source.DATA and not relations.is_patched(step):
        return problem._replace(strict=False)
    return problem
