"""A baseline as bytes: JSON, with one sorted line a finding and no line numbers, so that it diffs well."""

import json
import re
from collections import defaultdict
from typing import Any

from fastnan_lint.findings import Signature, SourceError
from fastnan_lint.sources.script import decode

# Users commit these files. Every version that was ever written must stay readable.
VERSION = 1
_FIELDS = ("path", *Signature._fields)
_CONFLICT = re.compile(r"(?m)^(?:<{7}|={7}|>{7})")

Entries = dict[str, list[Signature]]  # by path


def dump(entries: Entries) -> bytes:
    rows = sorted((path, *entry) for path, own in entries.items() for entry in own)
    listed = ",".join(f"\n    {json.dumps(dict(zip(_FIELDS, row, strict=True)))}" for row in rows)
    return f'{{\n  "version": {VERSION},\n  "findings": [{listed}\n  ]\n}}\n'.encode()


def load(data: bytes) -> Entries:
    """Raise a `SourceError` that says what is wrong."""
    content = _parse_json(data)
    version = content.get("version") if isinstance(content, dict) else None
    if type(version) is not int or version < 1:
        raise SourceError('not a baseline: it has no "version" number')
    if version > VERSION:
        raise SourceError(
            f"a baseline of version {version}, and this release reads {VERSION}; upgrade fastnan"
        )
    if content.keys() != {"version", "findings"} or not isinstance(content["findings"], list):
        raise SourceError('not a baseline: expected a "version", a list of "findings" and nothing else')
    entries = defaultdict(list)
    for number, row in enumerate(content["findings"], 1):
        if flaw := _flaw(row):
            raise _damaged(f"finding {number} {flaw}")
        entries[row["path"]].append(Signature(*(row[name] for name in Signature._fields)))
    return dict(entries)


def _damaged(cause: str) -> SourceError:
    return SourceError(f"damaged baseline: {cause}; mend it, or delete it and run --write-baseline")


def _parse_json(data: bytes) -> Any:
    text = decode(data, "utf-8-sig")
    if not text.strip():
        raise _damaged("the file is empty")
    if conflict := _CONFLICT.search(text):
        line = text.count("\n", 0, conflict.start()) + 1
        raise _damaged(f"a merge conflict on line {line}")
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise _damaged(f"invalid JSON on line {error.lineno} ({error.msg.removesuffix(' at')})") from None
    except (ValueError, RecursionError) as error:
        raise _damaged(f"invalid JSON ({error})") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise _damaged(f'"{key}" is given twice')
        members[key] = value
    return members


def _flaw(row: Any) -> str | None:
    if not isinstance(row, dict):
        return "is not an object"
    for name in (*_FIELDS, *row):
        if name not in _FIELDS:
            return f'has the unknown field "{name}"'
        if not isinstance(row.get(name), str):
            return f'has no text for "{name}"'
    return None
