"""Reads a function's source, and makes copies of it that see other globals. The function itself is never changed."""

import __future__

import ast
import contextlib
import functools
import inspect
import re
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any

ROTATION_NAME = re.compile(r"apply_\w*(rotary|rope)")


class Source:
    """A rotation function that is imported or defined inside `function` is moved out of it, to be a global."""

    def __init__(self, function: FunctionType) -> None:
        self.function, self._text = function, "def unknown(): pass"
        self.moved: dict[str, Any] = {}
        with contextlib.suppress(OSError, SyntaxError, StopIteration):
            text = inspect.getsource(function.__code__)
            # Dedenting would fail on a string whose lines start at the margin.
            margin = "if True:\n" if text[0].isspace() else ""
            text = "\n" * (function.__code__.co_firstlineno - 1 - bool(margin)) + margin + text
            next(x for x in ast.walk(ast.parse(text)) if isinstance(x, ast.FunctionDef))
            self._text = text
        tree, code = self.parse(), function.__code__
        # Neither a file that has since been edited nor a closure would compile to the same function.
        self.can_change = not code.co_freevars and _names(self._compile(tree)) == _names(code)
        definitions = [(name, node) for node in ast.walk(tree) if node is not tree and (name := _defines(node))]
        closures = [x.co_name for x in code.co_consts if isinstance(x, CodeType) and x.co_freevars]
        stored = [x.id for x in ast.walk(tree) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)]
        for name, node in definitions if self.can_change else ():
            if name not in closures + stored and [x for x, _ in definitions].count(name) == 1:
                scope = dict(function.__globals__)
                with contextlib.suppress(NameError, ImportError):  # Its defaults may name local variables.
                    exec(self._module(node), scope)
                    self.moved[name] = scope[name]

    def parse(self) -> ast.FunctionDef:
        """A new tree, which has no statements of note if there is no source."""
        tree = next(x for x in ast.walk(ast.parse(self._text)) if isinstance(x, ast.FunctionDef))
        for node in ast.walk(tree):
            for _, block in ast.iter_fields(node):
                if isinstance(block, list):
                    block[:] = [ast.Pass() if _defines(x) in self.moved else x for x in block]
        return tree

    def rotations(self) -> dict[str, Callable[..., Any]]:
        code, scope = self.function.__code__, self.function.__globals__
        names = [
            x for x in global_names(code) if ROTATION_NAME.search(x) and x not in code.co_varnames + code.co_cellvars
        ]
        return {name: scope[name] for name in names if callable(scope.get(name))} | self.moved

    def copy(self, changes: dict[str, Any], tree: ast.FunctionDef | None) -> FunctionType:
        """The function with other globals. Changing the real ones would affect every model of its class."""
        function = self.function
        # Given a module's name, torch.compile would look the globals up in that module.
        scope = {name: value for name, value in function.__globals__.items() if name != "__name__"}
        code = function.__code__.replace() if tree is None else self._compile(tree)
        return _copy(function, code, scope | self.moved | changes, function.__closure__)

    def _module(self, statement: Any) -> CodeType:
        code, module = self.function.__code__, ast.fix_missing_locations(ast.Module([statement], []))
        flags = code.co_flags & __future__.annotations.compiler_flag
        return compile(module, code.co_filename, "exec", flags, dont_inherit=True)

    def _compile(self, tree: ast.FunctionDef) -> CodeType:
        return next(x for x in self._module(tree).co_consts if isinstance(x, CodeType) and x.co_name == tree.name)


def global_names(code: CodeType) -> list[str]:
    """Those of globals and attributes. Before Python 3.12, a comprehension keeps its own."""
    inner = [x for x in code.co_consts if isinstance(x, CodeType)]
    return [*code.co_names, *[name for x in inner for name in global_names(x)]]


def rewrap(function: Any, innermost: FunctionType) -> FunctionType | None:
    """`function`'s decorators around another function, or `None` if one does not keep what it wraps in its closure."""
    if not hasattr(function, "__wrapped__"):
        return innermost
    cells = getattr(function, "__closure__", None) or ()
    holds = [_holds(cell, function.__wrapped__) for cell in cells]
    if not any(holds) or (inner := rewrap(function.__wrapped__, innermost)) is None:
        return None
    closure = tuple(CellType(inner) if held else cell for cell, held in zip(cells, holds, strict=True))
    copy = _copy(function, function.__code__, function.__globals__, closure)
    return functools.update_wrapper(copy, inner)  # type: ignore[return-value]


def _copy(function: FunctionType, code: CodeType, scope: dict[str, Any], closure: Any) -> FunctionType:
    copy = FunctionType(code, scope, None, function.__defaults__, closure)
    copy.__kwdefaults__, copy.__annotations__ = function.__kwdefaults__, function.__annotations__
    return copy


def _holds(cell: CellType, value: object) -> bool:
    with contextlib.suppress(ValueError):  # The cell is empty.
        return cell.cell_contents is value
    return False


def _names(code: CodeType) -> tuple[object, ...]:
    return code.co_name, code.co_names, code.co_varnames


def _defines(node: object) -> str | None:
    """The name of the rotation function that a statement defines or imports."""
    match node:
        case ast.FunctionDef(name=name) | ast.ImportFrom(names=[ast.alias(name=name, asname=None)]):
            return name if ROTATION_NAME.search(name) else None
    return None
