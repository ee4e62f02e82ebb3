"""What a patch did, and how to take it back."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class Patch:
    """What `patch` did. Print it for a summary. As a context manager, it undoes the patch on exit."""

    patched: dict[str, str] = field(default_factory=dict)
    """The name of each changed module, and the convention that it follows."""
    left_alone: dict[str, str] = field(default_factory=dict)
    """The name of each other module that calls a rotation, and why it was not changed."""
    conditional: dict[str, str] = field(default_factory=dict, kw_only=True)
    """Those of `patched` that may or may not reach the kernel, and what that depends on."""
    ran: set[str] = field(default_factory=set, kw_only=True)
    """The names of the modules that have called the kernel so far. Compiled calls are not recorded."""
    fused: set[str] = field(default_factory=set, kw_only=True)
    """Those of `ran` in which the kernel has also computed a norm."""
    _changes: list[Callable[[], None]] = field(default_factory=list, repr=False)

    def undo(self) -> None:
        """Restore the model. Calling this again is harmless."""
        while self._changes:
            self._changes.pop()()

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __str__(self) -> str:
        lines = []
        certain = {name: detail for name, detail in self.patched.items() if name not in self.conditional}
        groups = {"Patched": certain, "May not run the kernel in": self.conditional, "Left alone": self.left_alone}
        for verb, modules in groups.items():
            for detail in dict.fromkeys(modules.values()):
                first, *others = [name for name in modules if modules[name] == detail]
                lines.append(f"{verb} {first}{f' and {len(others)} more' if others else ''}: {detail}")
        return "\n".join(lines) or "Patched nothing: no module's forward calls a known rotation function"
