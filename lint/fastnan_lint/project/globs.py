"""One line of a .gitignore, matched as git matches it: against one file or folder, byte by byte.

pathspec translates the wildcards. It also lets a pattern match whatever lies below a match, and hands `[...]`
to `re` as it stands, so the pattern is respelled first.
"""

import re
import string
from contextlib import suppress

_END = "\0"  # follows both pattern and path, and is in no name, so that a match cannot stop at a parent
_UNPADDED = re.compile(r"(?s)(?: *(?:\\.?|[^ ]))*+")
_SPECIAL = re.compile(
    r"(?s)\\.|\*{2,}|\[(?P<negated>[!^]?+)(?P<members>\]?+(?:\[:\w*:\]|\\.|[^\]])*+)\]|\[|\\\Z"
)
_MEMBER = re.compile(r"(?s)\[:(\w*):\]|\\?(.)(?:-\\?(.))?")
_GRAPHIC = string.ascii_letters + string.digits + string.punctuation
_CLASSES = {
    "alnum": string.ascii_letters + string.digits,
    "alpha": string.ascii_letters,
    "blank": " \t",
    "cntrl": "".join(map(chr, [*range(32), 127])),
    "digit": string.digits,
    "graph": _GRAPHIC,
    "lower": string.ascii_lowercase,
    "print": _GRAPHIC + " ",
    "punct": string.punctuation,
    "space": " \t\n\r",
    "upper": string.ascii_uppercase,
    "xdigit": string.hexdigits,
}


def as_bytes(text: str, *, fold_case: bool = False) -> str:
    """Return `text` with one character for each of its bytes."""
    data = text.encode(errors="surrogateescape")
    return (data.lower() if fold_case else data).decode("latin-1")


class Glob:
    """Git passes over mistakes in silence. `flaw` names those that a setting is refused for."""

    def __init__(self, line: str, *, fold_case: bool = False) -> None:
        from pathspec import GitIgnoreSpec  # slow to import, and a run on one file rarely needs it

        unpadded = _UNPADDED.match(as_bytes(line, fold_case=fold_case))
        text = unpadded[0] if unpadded and not line.startswith("#") else ""
        self.negated, self._only_folders = text.startswith("!"), text.endswith("/")
        self.takes_all_below = False
        self.flaw = ""
        self._pattern = None
        text = text.removeprefix("!").removesuffix("/")
        start = "/top/" if "/" in text else "/top/**/"
        with suppress(_MatchesNothing):
            text = _SPECIAL.sub(self._respelled, text.removeprefix("/"))
            self.takes_all_below = text.rpartition("/")[2] == "**"
            if text:
                whole = start + text + "/*" * self.takes_all_below + _END
                [self._pattern] = GitIgnoreSpec.from_lines([whole]).patterns

    def matches(self, path: str, *, is_folder: bool) -> bool:
        """`path` is relative, has forward slashes, and went through `as_bytes`."""
        if self._pattern is None or (self._only_folders and not is_folder):
            return False
        return self._pattern.match_file(f"top/{path}{_END}") is not None

    def _respelled(self, special: re.Match[str]) -> str:
        if special[0] in ("[", "\\"):
            self.flaw = "it ends with a backslash" * (special[0] == "\\")
            raise _MatchesNothing
        if special["members"] is None:
            return "**" if special[0].startswith("*") else special[0].replace("\\/", "/")
        members = self._members(special["members"])
        if special["negated"]:
            members = set(map(chr, range(256))) - members
        members -= {"/", _END}
        if not members:
            raise _MatchesNothing
        # In this order, and after a character that no byte is, each member stands for itself.
        plain = "".join(sorted(members - {"]", "-"}))
        return f"[{']' * (']' in members)}\u0100{plain}{'-' * ('-' in members)}]"

    def _members(self, listed: str) -> set[str]:
        members: set[str] = set()
        for name, first, last in _MEMBER.findall(listed):
            if not first:
                if name not in _CLASSES:
                    raise _MatchesNothing
                members.update(_CLASSES[name])
                continue
            if last and last < first:
                self.flaw = f"the range {first}-{last} runs backwards"
            members.update(first, map(chr, range(ord(first), ord(last or first) + 1)))
        return members


class _MatchesNothing(Exception):
    pass
