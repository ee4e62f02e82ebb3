"""Finds out, by calling it, which rotation a function computes, and for which shapes."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from .._rotate import formula
from .._rotate.checks import as_batched
from .._rotate.form import Form
from .._rotate.layout import swap_heads
from .._rotate.ops import Options
from ._conventions import Convention, Layout, compute
from ._roles import Usage, roles_of

_STATES = (torch.float32, torch.bfloat16, torch.float16)
REAL_DTYPES = (*[(dtype, dtype) for dtype in _STATES], *[(dtype, torch.float32) for dtype in _STATES[1:]])
"""The dtypes of the states and of the tables that are probed. Autocast gives the mixed ones."""
COMPLEX_DTYPES = tuple((dtype, torch.complex64) for dtype in _STATES)
_LAYOUTS = [
    *[Layout("bhtd", tables) for tables in ("btd", "td", "1td", "b1td")],
    *[Layout("bthd", tables) for tables in ("btd", "td", "bt1d", "t1d")],
    Layout("thd", "td"),
]
_SIZES = {"b": 2, "h": 6, "t": 5, "d": 24, "1": 1}
_FEWER_FEATURES, _FEWER_TOKENS = 8, 3


class Finding(NamedTuple):
    convention: Convention
    layouts: tuple[Layout, ...]
    """Those in which the function follows the convention."""
    takes_fewer_queries: bool
    """Whether it is written for fewer queries than keys, which one launch cannot rotate."""


@torch.autocast("cpu", enabled=False)
def identify(function: Callable[..., Any], usage: Usage) -> Finding | None:
    """The convention that `function` follows bit for bit when it is used so."""
    call = partial(roles_of(function).call, function, usage)
    for convention in _conventions():
        agrees = partial(_agrees, call, usage[0], convention)
        if whole := list(filter(agrees, _LAYOUTS)):
            spans = get_args(Layout.__annotations__["span"])[1:]
            parts = filter(agrees, [layout._replace(span=span) for layout in whole for span in spans])
            return Finding(convention, (*whole, *parts), usage[0] and _takes_fewer_queries(call, convention, whole[0]))
    return None


def _conventions() -> Iterator[Convention]:
    """The most usual come first."""
    flag = (False, True)
    tables: Any = [(False, "all"), *[(True, columns) for columns in get_args(Convention.__annotations__["columns"])]]
    pairings = ((False, False), (True, False), (False, True))
    for backwards, (interleaved, deinterleaves), (per_pair, columns), round_once, promotes in itertools.product(
        flag, pairings, tables, flag, flag
    ):
        complex_product = interleaved and round_once and not promotes
        if columns != "complex" or complex_product:
            yield Convention(Form(interleaved, per_pair, round_once), columns, promotes, deinterleaves, backwards)


def _draw(convention: Convention, layout: Layout, dtype: torch.dtype, table_dtype: torch.dtype) -> list[Any]:
    """q, k, cos and sin. The tables are not those of real angles, so no symmetry of theirs can hide a difference."""
    generator = torch.Generator().manual_seed(0)

    def draw(axes: str, **sizes: int) -> Tensor:
        shape = [(_SIZES | sizes)[axis] for axis in axes]
        x = torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32)
        # Whether a complex product fuses its multiplications varies by machine. Short numbers make them exact.
        return x.bfloat16().float() if table_dtype.is_complex else x

    width = (_FEWER_FEATURES if "features" in layout.span else _SIZES["d"]) // convention.features_per_column
    tokens = _FEWER_TOKENS if "tokens" in layout.span else _SIZES["t"]
    cos, sin = (draw(layout.tables, t=tokens, d=width) for _ in range(2))
    tables = (torch.complex(cos, sin), None) if table_dtype.is_complex else (cos.to(table_dtype), sin.to(table_dtype))
    return [draw(layout.states).to(dtype), draw(layout.states, h=3).to(dtype), *tables]


def _agrees(call: Callable[..., Any], has_keys: bool, convention: Convention, layout: Layout) -> bool:
    for dtypes in COMPLEX_DTYPES if convention.columns == "complex" else REAL_DTYPES:
        q, k, cos, sin = _draw(convention, layout, *dtypes)
        tensors = (q, k if has_keys else None, cos, sin)
        try:
            given = [x if x is None else x.clone() for x in tensors]
            results, expected = call(*given), compute(_in_pytorch, convention, layout, *tensors)
            pairs = list(zip(results, expected, strict=True)) if has_keys else [(results, expected[0])]
            # The caller of a function that works in place may ignore its results, and the kernel writes only those.
            pairs += [(a, b) for a, b in zip(given, tensors, strict=True) if a is not None]
            if not all(a.dtype == b.dtype and torch.equal(a, b) for a, b in pairs):
                return False
        except Exception:  # A function with other arguments or shapes may fail in any way.
            return False
    return True


def _takes_fewer_queries(call: Callable[..., Any], convention: Convention, layout: Layout) -> bool:
    q, *others = _draw(convention, layout, *(COMPLEX_DTYPES if convention.columns == "complex" else REAL_DTYPES)[0])
    try:
        call(q.narrow(layout.token_axis, 0, _FEWER_TOKENS), *others)
    except Exception:
        return False
    return True


def _in_pytorch(tensors: tuple[Any, ...], options: Options) -> tuple[Any, ...]:
    """What `ops.rotate` computes."""
    form = Form(options.interleaved, options.per_pair, options.round_once)

    def rotate(x: Tensor) -> Tensor:
        cos, sin = (as_batched(table, x).unsqueeze(-2).flatten(0, 4 - x.ndim) for table in tensors[2:4])
        return torch.cat((x[..., : options.offset], formula.rotate(x[..., options.offset :], cos, sin, form)), -1)

    states = swap_heads(options.head_axis, *tensors[:2])
    return swap_heads(options.head_axis, *[x if x is None else rotate(x) for x in states])
