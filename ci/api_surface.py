"""Lists what programs can use of a checkout: public modules and their names, operators, and nox sessions.

`python ci/api_surface.py FOLDER` prints the list for any checkout. `released_api.json` is that of the last release.
"""

import ast
import importlib
import inspect
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import torch

Surface: TypeAlias = dict[str, list[str] | None]
"""By name: the parameters of a callable, or `None` for anything else. An operator's first entry is its result."""

_DOCUMENTED_SHARED = ("", ".barriers", ".gluon_model", ".interpreter", ".pytest_plugin", ".sass")


def _parameters(function: Any) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [
        ("*, " if each.kind is each.KEYWORD_ONLY else "") + str(each.replace(annotation=each.empty))
        for each in parameters
    ]


def _names(module_name: str) -> Iterator[tuple[str, list[str] | None]]:
    module = importlib.import_module(module_name)
    yield module_name, None
    defined = [name for name, value in vars(module).items() if getattr(value, "__module__", None) == module_name]
    for name in sorted({*getattr(module, "__all__", ()), *defined}):
        value = getattr(module, name)
        if name.startswith(("_", "pytest_")):
            continue
        has_signature = inspect.isfunction(inspect.unwrap(value)) or inspect.isclass(value)
        yield f"{module_name}:{name}", _parameters(value) if has_signature else None
        for member, method in inspect.getmembers(value, inspect.isfunction) if inspect.isclass(value) else ():
            if not member.startswith("_"):
                yield f"{module_name}:{name}.{member}", _parameters(method)


def _public_modules(source: Path) -> list[str]:
    paths = (file.relative_to(source).with_suffix("") for file in sorted(source.rglob("*.py")))
    modules = (".".join(path.parts).removesuffix(".__init__") for path in paths)
    return [module for module in modules if "._" not in module]


def _operators(packages: list[str]) -> Iterator[tuple[str, list[str]]]:
    for schema in torch._C._jit_get_all_schemas():
        if schema.name.partition("::")[0] in packages:
            arguments, _, result = str(schema).removeprefix(f"{schema.name}(").partition(") -> ")
            yield schema.name, [result, *arguments.split(", ")]


def _sessions(noxfile: Path) -> Iterator[tuple[str, None]]:
    for node in ast.parse(noxfile.read_text()).body:
        if isinstance(node, ast.FunctionDef) and "nox.session" in map(ast.unparse, node.decorator_list):
            yield f"nox -s {node.name}", None


def surface(root: Path) -> Surface:
    sources = sorted(root.glob("packages/*/src"))
    sys.path[:0] = map(str, [*sources, root / "shared" / "src"])
    modules = [module for source in sources for module in _public_modules(source)]
    modules += [f"kernel_shared{module}" for module in _DOCUMENTED_SHARED]
    found = dict(entry for module in modules for entry in _names(module))
    return found | dict(_operators([source.parent.name for source in sources])) | dict(_sessions(root / "noxfile.py"))


def breaks(released: Surface, current: Surface) -> list[str]:
    """What `current` has lost or changed. It may add names, and parameters that have defaults and move no others."""
    return [
        f"{name} is gone" if name not in current else f"{name} took {before}, and now takes {current[name]}"
        for name, before in released.items()
        if name not in current or not _accepts(before, current[name])
    ]


def _accepts(before: list[str] | None, now: list[str] | None) -> bool:
    if before is None or now is None:
        return before == now
    by_position = [parameter for parameter in before if not parameter.startswith("*")]
    added = set(now) - set(before)
    return now[: len(by_position)] == by_position and set(before) <= set(now) and all("=" in each for each in added)


if __name__ == "__main__":
    entries = sorted(surface(Path(sys.argv[1]).resolve()).items())
    print("{\n" + ",\n".join(f" {json.dumps(name)}: {json.dumps(value)}" for name, value in entries) + "\n}")
