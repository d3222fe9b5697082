"""The meaning of each simple statement. Each executor tells whether control can go on past it."""

from __future__ import annotations

import libcst as cst

from fastnan_lint.analysis.interpreter import conventions
from fastnan_lint.analysis.interpreter.access import as_array, imported
from fastnan_lint.analysis.interpreter.assignment import assign, update
from fastnan_lint.analysis.interpreter.control_flow import CONTROL_FLOW, switch_mode
from fastnan_lint.analysis.interpreter.expressions import operate
from fastnan_lint.analysis.interpreter.functions import define, define_class
from fastnan_lint.analysis.interpreter.machine import Executors, Interpreter
from fastnan_lint.analysis.values.names import dotted_text, star_names
from fastnan_lint.analysis.values.narrowing import facts_if
from fastnan_lint.analysis.values.value import NONE, Kind, Source, Value

_EXITS = ("exit", "quit", "sys.exit")
_SHOWING = ("print", "display")


def _expression(run: Interpreter, node: cst.Expr) -> bool:
    expression = node.value
    if isinstance(expression, cst.SimpleString):
        return True
    run.evaluate(expression)
    if not isinstance(expression, cst.Call):
        return True
    name = dotted_text(expression.func) or ""
    if id(expression) not in run.steps and name not in _SHOWING:
        _forget_zeros(run, expression)
    if name.endswith(("set_grad_enabled", "seterr")):
        switch_mode(run, expression)
    elif expression.args and _asserts(name):
        condition = run.steps.get(id(expression.args[0].value))
        if condition is not None and condition.result.dtype == "bool":
            run.state.learn(facts_if(condition.result, True, run.state))
    return name not in _EXITS


def _forget_zeros(run: Interpreter, call: cst.Call) -> None:
    """A call that is made for its effect may fill the zeros that it is given, as `all_reduce` does."""
    for arg in call.args:
        if type(arg.value) is cst.Name:
            value = run.state.slots.get((run.frame.scope, arg.value.value))
            if value is not None and value.range.constant == 0 and value.is_array:
                update(run, arg.value, run.unknown(Value(value.kind, source=Source.SETTING, grad=value.grad)))


def _asserts(function: str) -> bool:
    """Tell `torch._assert(x > 0)`, `check(x > 0)` and their like."""
    return any(word in function.lower() for word in ("assert", "check", "require", "ensure"))


def _assign(run: Interpreter, node: cst.Assign) -> bool:
    value = run.evaluate(node.value)
    for target in node.targets:
        assign(run, target.target, value)
    return True


def _annotated(run: Interpreter, node: cst.AnnAssign) -> bool:
    if node.value is None:
        if isinstance(node.target, cst.Name):
            declared = conventions.declared(node.target.value, node.annotation, conventions.SETTING)
            run.bind(node.target.value, run.unknown(declared))
        return True
    value = run.evaluate(node.value)
    typed = conventions.by_annotation(node.annotation.annotation) if value.kind is Kind.UNKNOWN else None
    if typed is not None and typed.is_array:
        value = as_array(run, value, typed.kind)
    elif typed is not None and value.step is None:
        value = run.unknown(typed)
    assign(run, node.target, value)
    return True


def _augmented(run: Interpreter, node: cst.AugAssign) -> bool:
    operands = run.evaluate(node.target), run.evaluate(node.value)
    assign(run, node.target, operate(run, node.operator, node, operands, (node.target, node.value)))
    return True


def _return(run: Interpreter, node: cst.Return) -> bool:
    run.frame.returns.append(NONE if node.value is None else run.evaluate(node.value))
    return False


def _assert(run: Interpreter, node: cst.Assert) -> bool:
    test = run.evaluate(node.test)
    if node.msg is not None:
        run.evaluate(node.msg)
    run.state.learn(facts_if(test, True, run.state))
    return dotted_text(node.test) != "False"


def _raise(run: Interpreter, node: cst.Raise) -> bool:
    if node.exc is not None:
        run.evaluate(node.exc)
    return False


def _bind_import(run: Interpreter, name: str, dotted: str, node: cst.CSTNode) -> None:
    run.note_import(dotted)
    run.frame.scope.imports[name] = dotted
    run.bind(name, imported(run, dotted, node))


def _import(run: Interpreter, node: cst.Import) -> bool:
    for alias in node.names:
        dotted, package = alias.evaluated_name, alias.evaluated_name.partition(".")[0]
        _bind_import(run, alias.evaluated_alias or package, dotted if alias.asname else package, node)
    return True


def _import_from(run: Interpreter, node: cst.ImportFrom) -> bool:
    module = "." * len(node.relative) + (dotted_text(node.module) or "")
    if isinstance(node.names, cst.ImportStar):
        for name, dotted in star_names(module).items():
            _bind_import(run, name, dotted, node)
    else:
        for alias in node.names:
            name = alias.evaluated_name
            origin = star_names(module).get(name, f"{module}.{name}")
            _bind_import(run, alias.evaluated_alias or name, origin, node)
    return True


def _function(run: Interpreter, node: cst.FunctionDef) -> bool:
    run.bind(node.name.value, define(run, node))
    return True


EXECUTORS: Executors = {
    **CONTROL_FLOW,
    cst.SimpleStatementLine: Interpreter.execute,
    cst.Expr: _expression,
    cst.Assign: _assign,
    cst.AnnAssign: _annotated,
    cst.AugAssign: _augmented,
    cst.Return: _return,
    cst.Assert: _assert,
    cst.Import: _import,
    cst.ImportFrom: _import_from,
    cst.FunctionDef: _function,
    cst.ClassDef: define_class,
    cst.Raise: _raise,
    **dict.fromkeys([cst.Break, cst.Continue], lambda run, node: False),
}
