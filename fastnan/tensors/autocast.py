"""Read autocast's state, and put it back."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch


def autocast_dtypes(kinds: Iterable[str]) -> dict[str, torch.dtype]:
    """The dtype that autocast is using, for each of these kinds of device where it is on."""
    return {kind: torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)}


class AutocastState:
    """For code that enters autocast in one event and leaves it in another, which may never come."""

    def __init__(self, kinds: Iterable[str]) -> None:
        self._depth = _depth()
        self._kinds = {
            kind: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
            for kind in {"cpu", "cuda", *kinds}
            if torch.amp.is_autocast_available(kind)
        }

    def restore(self) -> None:
        """Leave the regions entered since, or enter again those left."""
        for kind, (is_enabled, dtype) in self._kinds.items():
            torch.set_autocast_enabled(kind, is_enabled)
            torch.set_autocast_dtype(kind, dtype)
        excess = _depth() - self._depth
        for _ in range(abs(excess)):
            torch.autocast_decrement_nesting() if excess > 0 else torch.autocast_increment_nesting()
        torch.clear_autocast_cache()


@contextmanager
def autocasting(dtypes: Mapping[str, torch.dtype]) -> Iterator[None]:
    """Run under these dtypes. The block may leave autocast without having entered it."""
    with ExitStack() as stack:
        stack.callback(AutocastState(dtypes).restore)
        for kind, dtype in dtypes.items():
            stack.enter_context(torch.autocast(kind, dtype))
        yield


def _depth() -> int:
    torch.autocast_increment_nesting()
    return int(torch.autocast_decrement_nesting())
