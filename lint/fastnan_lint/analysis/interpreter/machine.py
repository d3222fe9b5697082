"""The abstract interpreter's working memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import libcst as cst

from fastnan_lint.analysis.values.objects import Function
from fastnan_lint.analysis.values.scope import Scope
from fastnan_lint.analysis.values.state import State
from fastnan_lint.analysis.values.value import UNKNOWN, Context, Library, Step, Value, number

Evaluators = Mapping[type, Callable[["Interpreter", Any], Value]]
Executors = Mapping[type, Callable[["Interpreter", Any], bool]]


class AllowanceSpent(Exception):
    """Following a call has taken too long to be worth it."""


@dataclass(eq=False)
class Survey:
    """One run of a module or function on its own, with the calls that it follows."""

    function: Function | None = None
    steps: list[Step] = field(default_factory=list)  # those that some rule watches
    defined: list[Function] = field(default_factory=list)  # to survey once this run has bound its names
    stored: dict[str, int] = field(default_factory=dict)  # the keys of the attributes set on `self`
    calls: list[Function] = field(default_factory=list)  # those being followed, outermost first
    allowance: int = 0  # expressions left to the outermost of them


@dataclass(eq=False)
class Frame:
    scope: Scope
    statement: cst.CSTNode
    module_index: int
    grad_enabled: bool = True
    errors_expected: bool = False
    conditional: bool = False
    returns: list[Value] = field(default_factory=list)


class Interpreter:
    def __init__(self, evaluators: Evaluators, executors: Executors, watched: frozenset[str]) -> None:
        self.evaluators, self.executors, self.watched = evaluators, executors, watched
        self.state = State()
        self.frame = Frame(Scope(), cst.Pass(), 0)
        self.survey = Survey()
        self.surveys: dict[int, Survey] = {}  # the latest of each function, by the id of its node
        self.stale: dict[Function, None] = {}  # methods that read an attribute before another one set it
        self.steps: dict[int, Step] = {}  # the latest step of each expression, by its id
        self.literals: dict[float | str, Value] = {}  # numbers and imported names, made once
        self.loops_entered = 0
        self.ambient: Library | None = None
        self.rehearsing = False  # in the first of a loop's two passes

    def evaluate(self, node: cst.CSTNode) -> Value:
        survey = self.survey
        if survey.calls:
            survey.allowance -= 1
            if survey.allowance < 0:
                raise AllowanceSpent
        evaluator = self.evaluators.get(type(node))
        return self.unknown() if evaluator is None else evaluator(self, node)

    def execute(self, suite: cst.BaseSuite | cst.SimpleStatementLine | cst.Module) -> bool:
        """Run a block, and tell whether control can reach its end."""
        return self.execute_all(suite.body)

    def execute_all(self, statements: Iterable[cst.CSTNode]) -> bool:
        continues = True
        for statement in statements:
            executor = self.executors.get(type(statement))
            if executor is not None:
                self.frame.statement = statement
                continues = executor(self, statement) and continues
        return continues

    @property
    def context(self) -> Context:
        frame = self.frame
        return Context(
            frame.statement,
            frame.module_index,
            frame.scope,
            self.ambient,
            bool(self.survey.calls),
            frame.conditional,
            frame.errors_expected,
        )

    def unknown(self, like: Value = UNKNOWN) -> Value:
        return self.state.fresh(
            like._replace(grad=False) if like.grad and not self.frame.grad_enabled else like
        )

    def constant(self, literal: float, node: cst.CSTNode) -> Value:
        value = self.literals.get(literal)
        if value is None:
            value = number(literal, node, self.frame.module_index).numbered(self.state.key("number", literal))
            if not value.infinite:  # an infinity is evidence, so remembers its line
                self.literals[literal] = value
        return value

    def either(self, values: Sequence[Value]) -> Value:
        return self.state.either(values, self.context)

    def bind(self, name: str, value: Value) -> None:
        scope = self.frame.scope
        scope.bound.add(name)
        self.state.slots.write((scope, name), value)

    def record(self, step: Step, result: Value) -> Value:
        """Link `step` into the graph as the maker of `result`, and keep it if a rule watches it."""
        step.result = result = result._replace(step=step)
        for operand in step.args:
            if operand.step is not None:
                operand.step.users.append(step)
        self.steps[id(step.node)] = step
        if step.name in self.watched:
            self.survey.steps.append(step)
        return result

    def note_import(self, dotted: str) -> None:
        package = dotted.partition(".")[0]
        if package.startswith(("torch", "fastai", "fastbook")):
            self.ambient = "torch"
        elif package in ("numpy", "pylab", "scipy") and self.ambient is None:
            self.ambient = "numpy"
