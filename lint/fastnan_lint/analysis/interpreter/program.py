"""Interpreting a whole script or notebook."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import libcst as cst

from fastnan_lint.analysis.interpreter.expressions import EVALUATORS
from fastnan_lint.analysis.interpreter.functions import survey_definitions
from fastnan_lint.analysis.interpreter.machine import Interpreter, Survey
from fastnan_lint.analysis.interpreter.statements import EXECUTORS
from fastnan_lint.analysis.values.value import Step


class Trace(NamedTuple):
    watched: list[Step]  # an expression has one step for each context that it ran in
    by_node: Mapping[int, Step]  # a step for every expression that is an operation, by its id


class Program:
    """Modules that share one namespace: a script, or a notebook's cells. More can follow at any time."""

    def __init__(self, watched: frozenset[str]) -> None:
        self._run = Interpreter(EVALUATORS, EXECUTORS, watched)
        self._modules = 0

    def extend(self, modules: Sequence[cst.Module]) -> Trace:
        """Run `modules` after the earlier ones, and return the watched steps that this added."""
        run = self._run
        run.survey, run.surveys = Survey(), {}
        for module in modules:
            run.frame.module_index = self._modules
            self._modules += 1
            run.execute(module)
        survey_definitions(run)
        run.stale.clear()
        return Trace(list(_in_real_contexts([run.survey, *run.surveys.values()])), run.steps)


def _in_real_contexts(surveys: Sequence[Survey]) -> Iterator[Step]:
    """A private helper has all its callers in this file. Where they were followed, they alone count."""
    followed = {id(step.node) for survey in surveys for step in survey.steps if step.context.followed}
    for survey in surveys:
        private = survey.function is not None and survey.function.is_private
        for step in survey.steps:
            if not private or step.context.followed or id(step.node) not in followed:
                yield step
