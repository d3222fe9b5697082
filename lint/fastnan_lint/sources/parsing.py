"""Text to syntax tree. Code is valid if either libcst or the running Python accepts it."""

import ast
import re
import warnings
from itertools import chain

import libcst as cst

from fastnan_lint.findings import SourceError
from fastnan_lint.sources.edits import Edit, MaskedText
from fastnan_lint.sources.lexing import scan
from fastnan_lint.sources.lines import Lines

_PARENTHESISED_TARGET = re.compile(r"(\([(\s]*)[\w.]+(\s*\)[) \t]*):")
_LEADING_CONTINUATION = re.compile(r"[ \t]*((?:\\\r?\n[ \t]*)+)")
_LONE_CARRIAGE_RETURN = re.compile(r"\r(?!\n)")


def python_error(text: str) -> SourceError | None:
    """Return the running Python's objection to the syntax of `text`, if it has one."""
    try:
        with warnings.catch_warnings(action="ignore"):  # about the user's escapes and literals
            ast.parse(text)
    except SyntaxError as error:
        offset = Lines(text).offset(error.lineno or 1, error.offset or 1)
        return SourceError(f"syntax error: {error.msg}", offset)
    except (ValueError, RecursionError, MemoryError) as error:
        return SourceError(f"syntax error: {str(error) or 'too complex for Python to parse'}")
    return None


def check_syntax(text: str) -> None:
    """Raise `SourceError` if `text` is not Python. Far cheaper than `parse` for valid code."""
    if python_error(text):
        parse(text)


def parse(text: str) -> tuple[cst.Module, MaskedText]:
    """Return the tree of `text`, and the equivalent text that it was in fact parsed from."""
    readable = MaskedText(_LONE_CARRIAGE_RETURN.sub("\n", text))
    module = _try_libcst(readable.text)
    if not isinstance(module, cst.Module):
        readable = MaskedText(readable.text, _libcst_workarounds(readable.text))
        if readable.masks:
            module = _try_libcst(readable.text)
    if isinstance(module, cst.Module):
        return module, readable
    raise _best_explanation(readable, module)


def _try_libcst(text: str) -> cst.Module | Exception:
    try:
        return cst.parse_module(text)
    except (cst.ParserSyntaxError, cst.CSTValidationError, cst.CSTLogicError, UnicodeError) as error:
        return error


def _libcst_workarounds(text: str) -> list[Edit]:
    """Return edits that respell valid code which libcst rejects: `(x): int = 1`, and a lone backslash."""
    masks = []
    statement_start = 0
    for kind, start, end in chain([("newline", 0, 0)], scan(text)):
        if kind == "newline" and (continuation := _LEADING_CONTINUATION.match(text, end)):
            masks.append(Edit(*continuation.span(1), ""))
        if kind == "newline" or text[start:end] == ";":
            statement_start = end
        elif (target := _PARENTHESISED_TARGET.match(text, start)) and not text[statement_start:start].strip():
            masks += [Edit(*target.span(1), ""), Edit(*target.span(2), "")]
    return masks


def _best_explanation(readable: MaskedText, refusal: Exception) -> SourceError:
    """Prefer Python's message, which is clearer, unless it only stumbled over newer syntax."""
    lines = Lines(readable.text)
    reached, objection = 0, str(refusal)
    if isinstance(refusal, cst.ParserSyntaxError):
        reached, objection = lines.offset(refusal.raw_line, refusal.raw_column + 1), refusal.message
    error = python_error(readable.text)
    if error is None:
        error = SourceError(f"valid Python that libcst cannot parse: {objection}", reached)
    elif error.offset is not None and _statements_between(readable.text, error.offset, reached):
        error = SourceError("syntax error: invalid syntax", reached)
    if error.offset is not None:
        error.offset = readable.original_offset(error.offset)
    return error


def _statements_between(text: str, start: int, end: int) -> bool:
    """Return whether libcst, to get from `start` to `end`, must have accepted a further line of code."""
    for token in scan(text[:end]):
        if token.kind == "newline" and token.start >= start:
            return any(line.strip()[:1] not in ("", "#") for line in text[token.end : end].split("\n"))
    return False
