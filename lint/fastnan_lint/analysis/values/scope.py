"""Python's nested namespaces."""

from __future__ import annotations

from dataclasses import dataclass, field

from fastnan_lint.analysis.values.names import Names


@dataclass(eq=False)
class Scope:
    """The names of one module, class body, call or comprehension. Their values are in the `State`."""

    parent: Scope | None = None
    bound: set[str] = field(default_factory=set)
    imports: dict[str, str] = field(default_factory=dict)

    def owner_of(self, name: str) -> Scope | None:
        scope: Scope | None = self
        while scope is not None and name not in scope.bound:
            scope = scope.parent
        return scope

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self.owner_of(name) is not None

    @property
    def names(self) -> Names:
        """The visible imports, as the analysis has left them."""
        outer = self.parent.names if self.parent else Names({})
        inherited = {name: dotted for name, dotted in outer.imports.items() if name not in self.bound}
        return Names(inherited | self.imports, self)
