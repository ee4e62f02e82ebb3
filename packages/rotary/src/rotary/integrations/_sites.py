"""Finds out, from its source, where a `forward` calls a function and which conditions stand in the way."""

import ast
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

_NOT_FOLLOWED = (
    *(ast.For, ast.While, ast.Match, ast.ExceptHandler, ast.BoolOp, ast.FunctionDef, ast.Lambda),
    *(ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp),
)


class Condition(NamedTuple):
    test: ast.expr | None
    """`None` stands for control flow that is not followed, such as a loop or an early return."""
    wanted: bool = True

    def holds(self, owners: Mapping[str, Any]) -> bool | None:
        """`None` if the layer's settings do not decide it."""
        # The bool tells a flag that is set to None from one that is not known.
        fails = None if self.test is None else evaluate(ast.UnaryOp(ast.Not(), self.test), owners)
        return None if fails is None else fails != self.wanted

    def describe(self) -> str:
        if self.test is None:
            return "its forward reaches the call"
        return f"`{ast.unparse(self.test)}` is {'true' if self.wanted else 'false'}"


class Site(NamedTuple):
    """A place where the function `label` is used."""

    label: str
    call: ast.Call | None
    """`None` if the arguments cannot be seen."""
    conditions: tuple[Condition, ...]


_UNKNOWN = Condition(None)


def find_sites(tree: ast.FunctionDef, labels: Collection[str]) -> list[Site]:
    """At least one site for each of `labels`, which are global names in `tree`."""
    sites = list(_walk(tree.body, labels, ()))
    return sites + [Site(label, None, (_UNKNOWN,)) for label in labels if all(site.label != label for site in sites)]


def evaluate(expression: ast.expr, owners: Mapping[str, Any]) -> Any:
    """The value of an expression such as `self.config.flag`, or `None` if the layer's settings do not fix it.

    `owners` are the arguments that are known, such as `self`.
    """
    if any(
        isinstance(node, ast.Call) or (isinstance(node, ast.Attribute) and node.attr == "training")
        for node in ast.walk(expression)
    ):
        return None
    try:
        return eval(ast.unparse(expression), {"__builtins__": {}, **owners})
    except Exception:  # Most often it names an argument or a local variable.
        return None


def _walk(nodes: Collection[ast.AST], labels: Collection[str], conditions: tuple[Condition, ...]) -> Iterator[Site]:
    for node in nodes:
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in labels:
            unpacks = any(isinstance(x, ast.Starred) for x in node.args) or not all(x.arg for x in node.keywords)
            yield Site(node.func.id, None if unpacks else node, conditions)
        elif isinstance(node, ast.Name) and node.id in labels:
            yield Site(node.id, None, (*conditions, _UNKNOWN))
        elif isinstance(node, ast.If | ast.IfExp):
            for branch, wanted in ((node.body, True), (node.orelse, False)):
                inner = (*conditions, Condition(node.test, wanted))
                yield from _walk(branch if isinstance(branch, list) else [branch], labels, inner)
        else:
            inner = (*conditions, _UNKNOWN) if isinstance(node, _NOT_FOLLOWED) else conditions
            yield from _walk(list(ast.iter_child_nodes(node)), labels, inner)
        if any(isinstance(x, ast.Return) for x in ast.walk(node)):
            conditions = (*conditions, _UNKNOWN)
