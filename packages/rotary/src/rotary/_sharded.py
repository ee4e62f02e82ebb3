"""The public functions on DTensors.

Queries and keys take a call each, since they need not be sharded alike: one key head may serve every rank. Each
function here takes the public function and its arguments, and hands on the options unread.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ._common.arguments import check_shape, check_tensor
from ._common.sharding import Axes, leading_axes, on_shards
from ._rotate.checks import as_batched

_Pair = tuple[Tensor, Tensor | None]


def _axes(function: str, name: str, x: Tensor, cos: Tensor) -> Axes:
    """`name` is "q" or "k"."""
    heads = f"{leading_axes(x.ndim - 4)} batch tokens heads _" if x.ndim > 3 else "tokens heads _"
    as_batched(cos, x)  # This refuses the shapes that it cannot view.
    if cos.ndim == 3 and cos.shape[1] != x.shape[-3]:
        table = "tokens _ _"
    else:
        table = "batch tokens _ _" if cos.ndim == 4 else "batch tokens _"
    if function == "rms_norm_rotary":
        return Axes(function, {name: heads, f"{name}_weight": "_", "cos": table, "sin": table}, (heads,))
    output = f"{name}_embed"
    return Axes(function, {name: heads, output: heads, "cos": table, "sin": table}, (heads,), (output,))


def rotate(
    function: Callable[..., _Pair],
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    q_embed: Tensor | None,
    k_embed: Tensor | None,
    **options: Any,
) -> _Pair:
    def one(name: str, x: Tensor, out: Tensor | None) -> Tensor:
        def run(**local: Any) -> Tensor:
            return function(local[name], None, local["cos"], local["sin"], local[f"{name}_embed"], **options)[0]

        given = {name: x, f"{name}_embed": out, "cos": cos, "sin": sin}
        return on_shards(run, _axes("apply_rotary_pos_emb", name, x, cos), **given)

    if k is not None and q_embed is not None and q_embed is not q:
        k = k.clone()  # The first call may overwrite it.
    return one("q", q, q_embed), None if k is None else one("k", k, k_embed)


def normalise_and_rotate(
    function: Callable[..., _Pair],
    q: Tensor,
    k: Tensor | None,
    q_weight: Tensor,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    /,
    **options: Any,
) -> _Pair:
    def one(name: str, x: Tensor, weight: Tensor | None) -> Tensor:
        def run(**local: Any) -> Tensor:
            return function(local[name], None, local[f"{name}_weight"], None, local["cos"], local["sin"], **options)[0]

        given = {name: x, f"{name}_weight": weight, "cos": cos, "sin": sin}
        return on_shards(run, _axes("rms_norm_rotary", name, x, cos), **given)

    return one("q", q, q_weight), None if k is None else one("k", k, k_weight)


def rotate_in_place(
    function: Callable[..., None],
    query: Tensor,
    key: Tensor | None,
    cache: Tensor,
    positions: Tensor,
    /,
    **options: Any,
) -> None:
    def one(name: str, x: Tensor) -> None:
        def run(**local: Any) -> None:
            function(local["positions"], local[name], None, cos_sin_cache=local["cos_sin_cache"], **options)

        check_tensor(name, x)
        check_shape("positions", positions, "T" if positions.ndim == 1 else "B, T", tuple(x.shape[: positions.ndim]))
        tokens = "tokens" if positions.ndim == 1 else "batch tokens"
        heads = f"{tokens} heads _" if x.ndim == positions.ndim + 2 else f"{tokens} heads"
        axes = Axes("rotary_embedding", {name: heads, "positions": tokens, "cos_sin_cache": "_ _"}, (), (name,))
        on_shards(run, axes, **{name: x, "positions": positions, "cos_sin_cache": cache})

    check_tensor("positions", positions)
    if key is query:
        raise ValueError("query and key must be different tensors, got the same one twice")
    one("query", query)
    if key is not None:
        one("key", key)
