"""Edits a function's tree so that the norms whose results go on to a rotation are deferred. See `_fusion.py`."""

import ast
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ._fusion import Norm, cat, force, identify_norm
from ._sites import evaluate

HELPERS = {"_rotary_cat": cat, "_rotary_force": force}


def defer_norms(tree: ast.FunctionDef, states: Sequence[ast.expr], owners: Mapping[str, Any]) -> dict[str, Norm]:
    """`states` are arguments of rotations in `tree`. Returns the norms, under the global names that `tree` now calls.

    Each name is the norm's expression, such as "self.q_norm", which no other global can have.
    """
    norms: dict[ast.Call, Norm] = {}
    cats: set[ast.Call] = set()
    passed_on: set[ast.Name] = set()
    holders: set[str] = set()
    updated = {ast.unparse(node.target) for node in ast.walk(tree) if isinstance(node, ast.AugAssign)}

    def follow(node: ast.expr | None) -> set[str]:
        """Lets the value of `node` be deferred, and returns the variables that it comes from."""
        match node:
            case ast.Name(id=name) if name not in updated:
                passed_on.add(node)
                return {name}
            case ast.Call(func=ast.Attribute(value=inner, attr="transpose"), args=[_, _], keywords=[]):
                return follow(inner)
            case ast.Call(args=[ast.List(elts=parts) | ast.Tuple(elts=parts), *_]) if _is_plain_cat(node):
                cats.add(node)
                return set().union(*map(follow, parts))
            case ast.Call(args=[_], keywords=[]) if norm := norms.get(node) or identify_norm(
                evaluate(node.func, owners)
            ):
                norms[node] = norm
        return set()

    for state in states:
        wanted = follow(state)
        for statement, name, value in reversed(list(_assignments(tree.body))):
            if name in wanted and (statement.end_lineno or 0) < state.lineno:
                holders.add(name)
                # A statement under an `if` may be skipped, which leaves the earlier value.
                wanted = (wanted - {name} if statement in tree.body else wanted) | follow(value)
    if not norms:
        return {}
    # A deferred norm reads its input late, so it would see a write to that or to any view of it.
    first, last = min(call.lineno for call in norms), max(state.lineno for state in states)
    if any(first <= node.lineno <= last for node in _writes(tree)):
        return {}

    class Forcing(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            if node.id in holders and isinstance(node.ctx, ast.Load) and node not in passed_on:
                return ast.copy_location(ast.Call(ast.Name("_rotary_force", ast.Load()), [node], []), node)
            return node

    Forcing().visit(tree)
    named = {ast.unparse(call.func): norm for call, norm in norms.items()}
    for call in norms:
        call.func, call.args = ast.Name(ast.unparse(call.func), ast.Load()), [call.func, *call.args]
    for call in cats:
        call.func = ast.Name("_rotary_cat", ast.Load())
    return named


def _is_plain_cat(call: ast.Call) -> bool:
    return ast.unparse(call.func) == "torch.cat" and all(keyword.arg == "dim" for keyword in call.keywords)


def _writes(tree: ast.FunctionDef) -> Iterator[ast.stmt | ast.expr | ast.keyword]:
    """What may change a tensor in place."""
    for node in ast.walk(tree):
        match node:
            case ast.AugAssign() | ast.Subscript(ctx=ast.Store()) | ast.keyword(arg="out" | "inplace"):
                yield node
            case ast.Call(func=ast.Attribute(attr=name)) if name.endswith("_"):
                yield node


def _assignments(block: Sequence[ast.stmt]) -> Iterator[tuple[ast.stmt, str, ast.expr | None]]:
    """Each variable with its value, if that can be seen. A loop or a `with` block is not looked into."""
    for statement in block:
        match statement:
            case ast.If():
                yield from _assignments(statement.body + statement.orelse)
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                yield statement, name, value
            case ast.Assign(targets=[ast.Tuple(elts=targets)], value=value):
                starred = any(isinstance(x, ast.Starred) for x in ast.walk(statement))
                values = value.elts if isinstance(value, ast.Tuple) and not starred else [None] * len(targets)
                pairs = zip(targets, values, strict=False)
                yield from ((statement, x.id, each) for x, each in pairs if isinstance(x, ast.Name))
