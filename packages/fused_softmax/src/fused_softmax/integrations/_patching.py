"""Replaces attributes of another library's modules and classes, and puts them back."""

import functools
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

_ABSENT = object()


class Patch:
    """Attributes are named by their full paths, as in `package.module:Class.method`."""

    def __init__(self, library: str) -> None:
        self._library = library
        self._originals: dict[tuple[Any, str], Any] = {}

    def apply(self, functions: Mapping[str, Callable[..., Any]], others: Mapping[str, Any] | None = None) -> None:
        """Replace everything or nothing. `functions` must take what they replace takes; `others` need not exist."""
        for path, function in functions.items():
            expected, found = _parameters(function), _parameters(self._original(path))
            if found != expected:
                raise self._unsupported(f"{path} must take {expected}, but takes {found}")
        replacements = {_locate(path): value for path, value in {**functions, **(others or {})}.items()}
        for (owner, name), value in replacements.items():
            self._originals.setdefault((owner, name), vars(owner).get(name, _ABSENT))
            setattr(owner, name, value)

    def undo(self) -> None:
        while self._originals:
            (owner, name), original = self._originals.popitem()
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

    def overriding(self, path: str, **overrides: Any) -> dict[str, Callable[..., Any]]:
        """An entry for `apply`, which calls the original with `overrides` in place of what its caller passed.

        A callable override chooses the value from the call's arguments by name.
        """
        original = self._original(path)
        signature = inspect.signature(original)
        if missing := [name for name in overrides if name not in signature.parameters]:
            raise self._unsupported(f"{path} must take {missing}, but takes {list(signature.parameters)}")

        @functools.wraps(original)
        def overridden(*args: Any, **kwargs: Any) -> Any:
            call = signature.bind(*args, **kwargs)
            for name, value in overrides.items():
                call.arguments[name] = value(call.arguments) if callable(value) else value
            return original(*call.args, **call.kwargs)

        return {path: overridden}

    def _original(self, path: str) -> Callable[..., Any]:
        owner, name = _locate(path)
        if not hasattr(owner, name):
            raise self._unsupported(f"{path} does not exist")
        replaced = self._originals.get((owner, name), _ABSENT)
        return getattr(owner, name) if replaced is _ABSENT else replaced

    def _unsupported(self, reason: str) -> RuntimeError:
        return RuntimeError(f"this version of {self._library} is not supported: {reason}; nothing was patched")


def _locate(path: str) -> tuple[Any, str]:
    module, _, attribute = path.partition(":")
    owner, _, name = attribute.rpartition(".")
    return pkgutil.resolve_name(f"{module}:{owner}"), name


def _parameters(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)
