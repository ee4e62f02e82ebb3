"""Tells a rotation function's arguments apart by their names: the states, the tables, and the settings."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

Usage: TypeAlias = tuple[Any, ...]
"""One way to call a function: whether it is given keys, and then the value of each setting."""


class Roles(NamedTuple):
    names: tuple[str, ...]
    """The parameters, in order."""
    states: tuple[str, ...]
    """q and k, or the only one."""
    tables: tuple[str, ...]
    """cos and sin, or the one that holds both, as a pair or as complex numbers."""
    settings: tuple[tuple[str, Any], ...]
    """The others, with their defaults."""

    def bind(self, arguments: Sequence[Any], keywords: Mapping[Any, Any]) -> tuple[Usage, Any, Any, Any, Any] | None:
        """The usage, q, k, cos and sin of a call. `None` stands for each that is absent, or for a call that is odd."""
        given = dict(zip(self.names, arguments), **keywords)  # noqa: B905
        if len(given) != len(arguments) + len(keywords):
            return None
        q, k = given.pop(self.states[0], None), given.pop(self.states[1], None) if len(self.states) == 2 else None
        cos, sin = given.pop(self.tables[0], None), given.pop(self.tables[-1], None)
        if isinstance(cos, (tuple, list)) and len(cos) == 2 and sin is None:
            cos, sin = cos
        usage = (k is not None, *[given.pop(name, default) for name, default in self.settings])
        return None if given else (usage, q, k, cos, sin)

    def call(self, function: Callable[..., Any], usage: Usage, q: Any, k: Any, cos: Any, sin: Any) -> Any:
        """The reverse of `bind`."""
        tables = (cos, sin) if len(self.tables) == 2 else (cos if sin is None else (cos, sin),)
        given = dict(zip((*self.states, *self.tables), (*(q, k)[: len(self.states)], *tables), strict=True))
        settings = zip(self.settings, usage[1:], strict=True)
        changed = {name: value for (name, default), value in settings if value is not default}
        return function(*[given[name] for name in self.names[: len(given)]], **changed)


_USUAL = Roles(("q", "k", "cos", "sin"), ("q", "k"), ("cos", "sin"), (("unsqueeze_dim", 1),))


def roles_of(function: Callable[..., Any]) -> Roles:
    """A guess, which the probe then tests. If the names give no hint, it is the most usual signature."""
    try:
        parameters = [x for x in inspect.signature(function).parameters.values() if x.kind is not x.VAR_KEYWORD]
    except (TypeError, ValueError):
        return _USUAL
    names = [x.name for x in parameters]
    cos, sin, both = ([name for name in names if word in name.split("_")][:1] for word in ("cos", "sin", "freqs"))
    tables = cos + sin if cos and sin else both
    count = min(map(names.index, tables), default=0)
    if count not in (1, 2) or {*names[count : count + len(tables)]} != {*tables}:
        return _USUAL
    settings = tuple((x.name, x.default) for x in parameters[count + len(tables) :])
    return Roles(tuple(names), tuple(names[:count]), tuple(tables), settings)
