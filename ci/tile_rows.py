"""Finds the rows of a package's tile tables, and notes which of them its calls select."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

from .layout import source_folder


def _rows(name: str, value: object) -> Iterator[tuple[str, object]]:
    """A row is a named tuple of plain values. Tables nest them in tuples and dictionaries."""
    if isinstance(value, tuple) and hasattr(value, "_fields") and not any(isinstance(each, tuple) for each in value):
        yield name, value
    elif isinstance(value, dict | tuple):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _rows(f"{name}[{key!r}]", each)


@contextlib.contextmanager
def unselected_rows(package: str) -> Iterator[dict[int, str]]:
    """Yields the name of each row by its `id`. A row leaves when one of the `select` functions returns it."""
    files = sorted(source_folder(package).rglob("tuning.py"))
    if not files:
        raise SystemExit(f"No operation of {package} has a tuning.py.")
    names = [".".join(file.relative_to(source_folder(package).parent).with_suffix("").parts) for file in files]
    modules = [importlib.import_module(name) for name in names]
    unselected: dict[int, str] = {}

    def noting(select: Callable[..., object], *arguments: Any, **options: Any) -> object:
        row = select(*arguments, **options)
        unselected.pop(id(row), None)
        return row

    with contextlib.ExitStack() as patches:
        for module in modules:
            for name, value in list(vars(module).items()):
                if name.startswith("select"):
                    patches.enter_context(mock.patch.object(module, name, partial(noting, value)))
                elif name.isupper():
                    unselected |= {id(row): label for label, row in _rows(f"{module.__name__}.{name}", value)}
        yield unselected
