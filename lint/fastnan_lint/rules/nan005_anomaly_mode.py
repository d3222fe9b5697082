import libcst as cst

from fastnan_lint.analysis.queries.confidence import HIGH
from fastnan_lint.analysis.values.names import dotted_text
from fastnan_lint.analysis.values.value import Step
from fastnan_lint.rules.fixing.fix import Fix
from fastnan_lint.rules.fixing.site import Site, has_no_effect
from fastnan_lint.rules.rule import Fault, rule
from fastnan_lint.sources.edits import Edit
from fastnan_lint.sources.lexing import logical_line_end, scan

_ADVICE = "remove it or put it behind a flag"


def _switch_off(site: Site) -> Fix | None:
    call = site.node
    while not isinstance(call, cst.Call) and call is not site.step.context.statement:
        call = site.cell.parent(call)
    if not isinstance(call, cst.Call):
        return None
    parent = site.cell.parent(call)
    is_switch = (site.names.resolve(call) or "").endswith("detect_anomaly")
    if is_switch and all(has_no_effect(argument.value) for argument in call.args):
        if isinstance(parent, cst.Expr):
            return _remove_statement(site, parent)
        if isinstance(parent, cst.WithItem) and not parent.asname:
            return _remove_context(site, parent)
    for index, argument in enumerate(call.args):
        keyword = argument.keyword.value if argument.keyword else "mode" if index == 0 else ""
        if keyword == ("mode" if is_switch else "detect_anomaly") and site.code(argument.value) == "True":
            return site.replace(argument.value, "False", "unsafe", _ADVICE)
    return None


def _remove_statement(site: Site, statement: cst.Expr) -> Fix | None:
    cell = site.cell
    start, end = cell.span(statement)
    line = cell.parent(statement)
    line_start = cell.line_start(start)
    is_alone = isinstance(line, cst.SimpleStatementLine) and len(line.body) == 1
    if not is_alone or cell.text[line_start:start].strip() or _holds_its_block_open(site, line):
        return site.fix("unsafe", _ADVICE, Edit(*cell.span(statement.value, parentheses=True), "pass"))
    return site.fix("unsafe", _ADVICE, _without_code(site, line_start, start, end))


def _holds_its_block_open(site: Site, line: cst.CSTNode) -> bool:
    """Tell whether `line` is the first of a block whose lines may all be removed together."""
    block = site.cell.parent(line)
    if not isinstance(block, cst.IndentedBlock) or block.body[0] is not line:
        return False
    return all("detect_anomaly" in site.code(other) for other in block.body)


def _without_code(site: Site, line_start: int, start: int, end: int) -> Edit:
    """Remove a line, or only its code if it has a comment."""
    cell = site.cell
    rest = cell.text[end : logical_line_end(cell.text, end)]
    if rest.strip():
        return Edit(start, end + len(rest) - len(rest.lstrip()), "")
    return Edit(line_start, cell.lines.offset(cell.place(end + len(rest)).line + 1, 1), "")


def _remove_context(site: Site, item: cst.WithItem) -> Fix | None:
    cell, statement = site.cell, site.cell.parent(item)
    assert isinstance(statement, cst.With)
    if len(statement.items) > 1:
        spans = [_item_span(site, other) for other in statement.items]
        index = statement.items.index(item)
        gap = (spans[index - 1][1], spans[index][1]) if index else (spans[0][0], spans[1][0])
        return site.fix("unsafe", _ADVICE, Edit(*gap, ""))
    start, end = cell.span(statement)
    first = cell.span(statement.body.body[0]).start
    if isinstance(statement.body, cst.SimpleStatementSuite):
        return site.fix("unsafe", _ADVICE, Edit(start, first, ""))
    line_start = cell.line_start(start)
    outer = cell.text[line_start:start]
    inner = cell.indent_at(first)
    if outer.strip() or not inner.startswith(outer):
        return None
    colon = cell.text.index(":", _item_span(site, item)[1])
    edits = [_without_code(site, line_start, start, colon + 1)]
    # Only lines that start outside strings move, so that a multi-line string keeps its value.
    for kind, _, line in scan(cell.text[:end], colon):
        if kind in ("newline", "break") and cell.text.startswith(inner, line):
            edits.append(Edit(line + len(outer), line + len(inner), ""))
    return site.fix("unsafe", _ADVICE, *edits)


def _item_span(site: Site, item: cst.WithItem) -> tuple[int, int]:
    last = item.asname.name if item.asname else item.item
    return site.cell.span(item.item, parentheses=True).start, site.cell.span(last, parentheses=True).end


@rule(
    {"detect_anomaly", "configure"},
    summary="Anomaly mode left on",
    explanation="""
        Anomaly mode records a stack trace for every operation and checks every gradient, which slows
        training down a great deal. Set with a plain call, it stays on for the whole process. Behind a flag
        or a test it is not reported.
    """,
    bad="""
        torch.autograd.set_detect_anomaly(True)
    """,
    good="""
        debug = False
        torch.autograd.set_detect_anomaly(debug)
    """,
    fixers=[_switch_off],
    needs="detect_anomaly|set_anomaly_enabled",
)
def anomaly_mode(step: Step) -> Fault | None:
    if step.context.conditional or not isinstance(step.node, cst.Call):
        return None
    switches = {dotted_text(arg.keyword): dotted_text(arg.value) for arg in reversed(step.node.args)}
    if step.name == "configure":
        is_on = switches.get("detect_anomaly") == "True"
    else:
        is_on = switches.get(None, switches.get("mode", "True")) == "True"
    if not is_on:
        return None
    return Fault("anomaly mode is always on, which slows every step", None, _ADVICE, HIGH)
