"""Functions and classes: each is surveyed on its own, and a call to one in the same file is followed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import libcst as cst

from fastnan_lint.analysis.interpreter import conventions
from fastnan_lint.analysis.interpreter.machine import AllowanceSpent, Frame, Interpreter, Survey
from fastnan_lint.analysis.values.interval import widen
from fastnan_lint.analysis.values.names import dotted_text
from fastnan_lint.analysis.values.objects import Class, Function, Imported, Instance, Method, holding
from fastnan_lint.analysis.values.scope import Scope
from fastnan_lint.analysis.values.state import Changes
from fastnan_lint.analysis.values.value import NAN, NONE, NOT_A_NUMBER, UNKNOWN, Kind, Source, Value, join

ALLOWANCE = 400  # expressions that following one call may evaluate; it keeps the whole run linear
_DEEPEST_CALL = 4
NO_GRAD = frozenset({"no_grad", "inference_mode"})
_CONSTRUCTORS = ("__init__", "__post_init__")
_TENSOR = UNKNOWN._replace(kind=Kind.TENSOR)


def define(run: Interpreter, node: cst.FunctionDef | cst.Lambda, owner: Class | None = None) -> Value:
    frame = run.frame
    defaults = {p.name.value: run.evaluate(p.default) for p in _parameters(node) if p.default is not None}
    for decorator in node.decorators if isinstance(node, cst.FunctionDef) else ():
        run.evaluate(decorator.decorator)
    decorators = frozenset(map(_decorator_name, node.decorators) if isinstance(node, cst.FunctionDef) else ())
    # A method does not see the names of its class body.
    scope = frame.scope.parent if owner is not None and frame.scope.parent else frame.scope
    grad_enabled = frame.grad_enabled and decorators.isdisjoint(NO_GRAD) and not _runs_without_autograd(owner)
    function = Function(
        node, frame.statement, scope, defaults, owner, decorators, grad_enabled, frame.module_index
    )
    if not run.survey.calls:
        run.survey.defined.append(function)
    return run.unknown(holding(function))


def define_class(run: Interpreter, node: cst.ClassDef) -> bool:
    cls = Class([run.evaluate(base.value) for base in node.bases])
    frame, outer = run.frame, run.frame.scope
    frame.scope = body = Scope(outer)
    for statement in node.body.body:
        if isinstance(statement, cst.FunctionDef):
            frame.statement = statement
            run.bind(statement.name.value, define(run, statement, cls))
        else:
            run.execute_all([statement])
    frame.scope = outer
    cls.members = {name: run.state.slots.get((body, name), UNKNOWN) for name in body.bound}
    run.bind(node.name.value, run.unknown(holding(cls)))
    return True


def _decorator_name(decorator: cst.Decorator) -> str:
    node = decorator.decorator
    return (dotted_text(node.func if isinstance(node, cst.Call) else node) or "").rpartition(".")[2]


def _runs_without_autograd(cls: Class | None) -> bool:
    """Autograd records neither `forward` nor `backward` of a custom function, nor an optimizer."""
    bases = [base.ref.dotted for base in cls.bases if isinstance(base.ref, Imported)] if cls else []
    return any(dotted.endswith((".Function", ".Optimizer")) for dotted in bases)


def _parameters(node: cst.FunctionDef | cst.Lambda) -> list[cst.Param]:
    return [*node.params.posonly_params, *node.params.params, *node.params.kwonly_params]


def _unpassed(run: Interpreter, function: Function, parameter: cst.Param) -> Value:
    """Return what a parameter holds when its caller is not known."""
    name = parameter.name.value
    default = function.defaults.get(name, NONE)
    # A number or True is what most callers get. None, False and inf only stand for "not given".
    is_off = isinstance(parameter.default, cst.Name) and parameter.default.value == "False"
    if default.ref is not NONE.ref and not is_off and not default.infinite:
        declared = conventions.declared(name, parameter.annotation)
        return run.unknown(declared if declared.is_array and not default.is_array else default)
    if function.name in _CONSTRUCTORS:
        otherwise = conventions.SETTING
    else:
        otherwise = _TENSOR if function.name == "forward" and parameter.default is None else UNKNOWN
    return run.unknown(conventions.declared(name, parameter.annotation, otherwise))


def _run_body(run: Interpreter, function: Function, passed: Mapping[str, Value]) -> None:
    node = function.node
    for parameter in _parameters(node):
        name = parameter.name.value
        value = passed.get(name) or _unpassed(run, function, parameter)
        run.bind(name, run.unknown() if value.ref is NAN.ref else value)  # only this caller passes a NaN
    for rest in (node.params.star_arg, node.params.star_kwarg):
        if isinstance(rest, cst.Param):
            run.bind(rest.name.value, run.unknown())
    if isinstance(node, cst.Lambda):
        run.frame.returns.append(run.evaluate(node.body))
    else:
        run.execute(node.body)


def _frame(function: Function, grad_enabled: bool) -> Frame:
    return Frame(Scope(function.scope), function.statement, function.module_index, grad_enabled)


def survey(run: Interpreter, function: Function) -> None:
    """Run `function` on arguments known only by their defaults, annotations and names."""
    outer, mark = (run.frame, run.survey, run.rehearsing), run.state.mark()
    run.frame, run.survey, run.rehearsing = _frame(function, function.grad_enabled), Survey(function), False
    run.surveys[id(function.node)] = run.survey
    parameters, passed = _parameters(function.node), {}
    if function.owner is not None and parameters and "staticmethod" not in function.decorators:
        receiver = function.owner if "classmethod" in function.decorators else Instance(function.owner)
        passed[parameters[0].name.value] = run.unknown(holding(receiver))
    _run_body(run, function, passed)
    if function.owner is not None:
        _publish_attributes(run, function, function.owner)
    survey_definitions(run)
    run.state.undo(mark)
    run.frame, run.survey, run.rehearsing = outer


def survey_definitions(run: Interpreter) -> None:
    """Survey the functions that the current run defined, now that their closures are complete."""
    for function in run.survey.defined:
        done = run.surveys.get(id(function.node))
        if done is None or done.function is not function:
            survey(run, function)
    if run.survey.function is None:
        for function in list(run.stale):
            survey(run, function)


def _publish_attributes(run: Interpreter, function: Function, cls: Class) -> None:
    for name, key in run.survey.stored.items():
        value, before = run.state.slots.get(key), cls.attributes.get(name)
        if value is None:
            continue
        if value.is_array and value.range.constant == 0:  # a buffer that something else fills
            value = Value(value.kind, source=Source.SETTING, dtype=value.dtype)
        if before is not None and before.ref is not NONE.ref:
            value = join(before, value)
            value = value._replace(range=widen(before.range, value.range))
        cls.attributes[name] = run.state.fresh(value)
        for reader in cls.readers.pop(name, ()):
            if reader is not function and reader.name not in _CONSTRUCTORS:
                run.stale[reader] = None


def instance_attribute(run: Interpreter, instance: Value, of: Class, name: str) -> Value | None:
    """Return an attribute or bound method, if the class or an ancestor in this file defines it."""
    for cls in of.lineage():
        constructor = cls.members.get("__init__", NONE).ref
        if isinstance(constructor, Function) and id(constructor.node) not in run.surveys:
            survey(run, constructor)
        if run.survey.function is not None:
            cls.readers.setdefault(name, []).append(run.survey.function)
        value = cls.attributes.get(name) or cls.members.get(name)
        if value is None or (value.ref is NAN.ref and not name.isupper()):  # a NaN holds a place
            continue
        function = value.ref
        if isinstance(function, Function) and function.owner and "staticmethod" not in function.decorators:
            return holding(Method(function, instance))
        return value
    return None


def follow(
    run: Interpreter, function: Function, args: Sequence[Value], keywords: Mapping[str, Value]
) -> Value:
    """Return what a call to `function` gives, by running its body on the actual arguments."""
    current, state = run.survey, run.state
    calls = current.calls
    if (
        not function.worth_following
        or function in calls
        or function is current.function
        or len(calls) >= _DEEPEST_CALL
    ):
        return run.unknown()
    positional = [*function.node.params.posonly_params, *function.node.params.params]
    passed = {parameter.name.value: arg for parameter, arg in zip(positional, args, strict=False)}
    if "*" not in keywords:
        passed = function.defaults | passed
    caller, mark, steps, rehearsing = run.frame, state.mark(), len(current.steps), run.rehearsing
    if not calls:
        current.allowance = ALLOWANCE
    run.frame = frame = _frame(function, caller.grad_enabled and function.grad_enabled)
    frame.conditional, frame.errors_expected = caller.conditional, caller.errors_expected
    calls.append(function)
    try:
        _run_body(run, function, passed | dict(keywords))
    except AllowanceSpent:
        if len(calls) > 1:
            raise
        function.worth_following = False
        del current.steps[steps:]
        state.undo(mark)
        return run.unknown()
    finally:
        calls.pop()
        run.frame, run.rehearsing = caller, rehearsing

    changes = state.undo(mark)
    for slot, value in changes.slots.items():
        if isinstance(slot, int):
            state.slots.write(slot, value)
    if len(current.steps) == steps and _is_unaffected(frame.returns, changes, [*args, *keywords.values()]):
        function.worth_following = False
    if len(frame.returns) <= 1:  # so a helper that validates its argument narrows it for the caller
        state.learn(changes.facts)
    return run.either(frame.returns) if frame.returns else run.unknown()


def _is_unaffected(returns: Sequence[Value], changes: Changes, args: Sequence[Value]) -> bool:
    """Tell that a call left no trace on any range, so that other arguments are unlikely to leave one."""
    if changes.facts or any(isinstance(slot, int) for slot in changes.slots):
        return False
    passed = {arg.key for arg in args}
    for value in returns:
        is_opaque = value.ref is NONE.ref or value.numbered(0) in (UNKNOWN, NOT_A_NUMBER)
        if not is_opaque or (value.key and value.key in passed):
            return False
    return not any(arg.ref is NONE.ref or arg.kind is Kind.SCALAR for arg in args)  # these choose branches
