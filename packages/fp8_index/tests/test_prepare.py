"""`prepare_queries` and `prepare_keys`, against the formula in float64."""

from contextlib import ExitStack
from functools import partial

import pytest
import torch

from fp8_index import prepare_keys, prepare_queries, split_packed_cache
from fp8_index._prepare import ops
from kernel_shared import testing
from kernel_shared.testing import assert_same_bits, scrambled, spread_out

FP8 = torch.float8_e4m3fn
FORMS = {
    "DeepSeek-V3.2": (128, 32, {"hadamard": True}, True),
    "GLM-5": (128, 32, {"interleaved": True}, False),
    "odd sizes": (52, 12, {}, False),
    "all features": (16, 8, {"interleaved": True, "hadamard": True}, False),
    "no rotation": (3, 0, {}, True),
}


@pytest.fixture(autouse=True)
def default_device(device):
    with ExitStack() as stack:
        stack.enter_context(device)
        yield stack


def angles(tokens, pairs):
    angle = torch.rand(tokens, pairs) * 7
    return {"cos": angle.cos(), "sin": angle.sin()}


def queries(tokens=3, heads=5, size=32, pairs=8):
    return {
        "q": torch.randn(tokens, heads, size).bfloat16(),
        "weights": torch.randn(tokens, heads),
        **angles(tokens, pairs),
    }


def keys(slots=(3, 17, 4), size=32, pairs=8):
    norm = {"norm_weight": torch.randn(size), "norm_bias": torch.randn(size).half()}
    cache = {"k_cache": torch.zeros(2, 16, size).to(FP8), "k_s_cache": torch.zeros(2, 16)}
    k, slots = (torch.randn(len(slots), size) + 3).bfloat16(), torch.tensor(slots, dtype=torch.int64)
    return {"k": k, **norm, **angles(len(slots), pairs), **cache, "slot_mapping": slots}


def written(arguments, function=prepare_keys, **options):
    function(**arguments, **options)
    return arguments["k_cache"].float().flatten(0, 1), arguments["k_s_cache"].flatten()


def cloned(arguments):
    return {name: x.clone() for name, x in arguments.items()}


@pytest.mark.quick
@pytest.mark.parametrize("form", FORMS)
def test_queries(backend, launched, transformed, assert_quantizes, form):
    size, pairs, transform, ue8m0 = FORMS[form]
    given = queries(3, 20, size, pairs)
    given["q"][1, 2] = 0
    values, q_s = prepare_queries(**given, **transform, ue8m0=ue8m0, backend=backend)
    assert (values.dtype, q_s.dtype) == (FP8, torch.float32)
    exact = transformed(given["q"], given["cos"], given["sin"], **transform)
    assert_quantizes(values, q_s / given["weights"], exact, ue8m0)
    assert launched == ["prepare_queries_kernel"] * (backend == "triton")


@pytest.mark.quick
@pytest.mark.parametrize("form", FORMS)
def test_keys(backend, launched, transformed, assert_quantizes, form):
    size, pairs, transform, ue8m0 = FORMS[form]
    given = keys((31, 0, 16, 5, 9, -1, 32, 2**40), size, pairs)
    values, scales = written(given, eps=0.1, **transform, ue8m0=ue8m0, backend=backend)
    centered = given["k"].double() - given["k"].double().mean(1, keepdim=True)
    normalized = centered / (centered.square().mean(1, keepdim=True) + 0.1).sqrt() * given["norm_weight"]
    exact = transformed(normalized + given["norm_bias"], given["cos"], given["sin"], **transform)
    slots = given["slot_mapping"][:5]
    assert_quantizes(values[slots], scales[slots], exact[:5], ue8m0)
    assert values.any(1).sum() == scales.count_nonzero() == 5
    assert launched == ["prepare_keys_kernel"] * (backend == "triton")


def test_a_nan_stays_in_its_own_head(backend):
    given = queries()
    given["q"][1, 2, 20] = torch.nan
    values, q_s = prepare_queries(**given, hadamard=True, backend=backend)
    assert q_s.isnan().nonzero().tolist() == values.float().isnan().any(2).nonzero().tolist() == [[1, 2]]


def test_any_strides():
    given = queries()
    assert_same_bits(prepare_queries(*map(scrambled, given.values())), prepare_queries(**given))
    given = keys()
    for actual, expected in zip(
        written({name: scrambled(x) for name, x in given.items()}), written(given), strict=True
    ):
        torch.testing.assert_close(actual, expected)  # The order of the norm's sums follows the layout.


def test_offsets_past_32_bits():
    given = queries()
    assert_same_bits(prepare_queries(**given | {"q": spread_out(given["q"], 0)}), prepare_queries(**given))
    given = keys()
    assert_same_bits(written(cloned(given) | {"k": spread_out(given["k"], 0)}), written(given))


def test_no_work(backend):
    for shape in ((0, 5), (3, 0)):
        values, q_s = prepare_queries(**queries(*shape), hadamard=True, backend=backend)
        assert (values.shape, q_s.shape) == ((*shape, 32), shape)
    assert not written(keys(()), backend=backend)[1].any()


def test_compile_with_a_packed_cache(backend, default_device):
    def both(q, k):
        prepare_keys(**k, hadamard=True, backend=backend)
        return prepare_queries(**q, hadamard=True, backend=backend)

    q, k, packed = queries(), keys(), torch.zeros(2, 16, 1, 36, dtype=torch.uint8)
    cache = {"k_cache": packed, "k_s_cache": None} if backend == "triton" else cloned(k)
    default_device.close()  # Under one, the compiler cannot trace `unflatten`.
    # Inductor rounds the reference's steps in its own way, so that one is only traced.
    compiled = (
        testing.compiled(both) if backend == "triton" else torch.compile(both, fullgraph=True, backend="aot_eager")
    )
    assert_same_bits(compiled(q, k | cache), both(q, k))
    actual = split_packed_cache(packed) if backend == "triton" else (cache["k_cache"], cache["k_s_cache"])
    assert_same_bits([x.float() for x in actual], [k["k_cache"].float(), k["k_s_cache"]])


def test_the_results_are_constants(backend):
    q, k = queries(), keys()
    for x in (q["q"], q["weights"], k["k"], k["norm_weight"]):
        x.requires_grad_()
    assert not any(x.requires_grad for x in (*prepare_queries(**q, backend=backend), *written(k, backend=backend)))


def test_opcheck():
    # The schema test compares tensors, which PyTorch cannot do in FP8.
    tests = ("test_autograd_registration", "test_faketensor")
    torch.library.opcheck(ops.PREPARE_QUERIES.op, (*queries().values(), True, True, False), test_utils=tests)
    packed = keys() | {"k_cache": torch.zeros(2, 16, 1, 36, dtype=torch.uint8), "k_s_cache": None}
    torch.library.opcheck(ops.PREPARE_KEYS.op, (*packed.values(), 1e-6, True, True, False))


@pytest.mark.gpu
def test_a_graph_sees_new_tokens():
    q, k = queries(), keys()
    graph, result = testing.captured(lambda: (prepare_keys(**k), prepare_queries(**q))[1])
    for x in (q["q"], k["k"]):
        x.normal_()
    graph.replay()
    assert_same_bits(result, prepare_queries(**q))
    assert_same_bits(written(cloned(k))[1], k["k_s_cache"].flatten())


@pytest.mark.parametrize(
    ("function", "changes", "error", "message"),
    [
        (prepare_queries, {"q": (3, 32)}, ValueError, r"q must have shape \[M, H, D\]"),
        (prepare_queries, {"weights": (3, 4)}, ValueError, r"weights must have shape .*\[3, 5\]"),
        (prepare_queries, {"cos": (9, 8)}, ValueError, r"cos must have shape .*\[3, \*\]"),
        (prepare_queries, {"sin": (3, 4)}, ValueError, r"sin must have shape .*\[3, 8\]"),
        (prepare_queries, {"cos": (3, 32), "sin": (3, 32)}, ValueError, "one column for each pair .* at most 16"),
        (prepare_queries, {"q": (3, 5, 24), "hadamard": True}, ValueError, "power of two for hadamard=True, got 24"),
        (prepare_queries, {"interleaved": 1}, TypeError, "interleaved must be a bool"),
        (prepare_keys, {"norm_weight": (16,)}, ValueError, r"norm_weight must have shape .*\[32\]"),
        (prepare_keys, {"norm_bias": None}, TypeError, "norm_bias must be a tensor"),
        (prepare_keys, {"k_s_cache": (2, 8)}, ValueError, "k_s_cache must have shape"),
        (prepare_keys, {"eps": -1.0}, ValueError, "eps must be at least 0"),
    ],
)
def test_bad_arguments(backend, function, changes, error, message):
    changes = {name: torch.ones(x) if isinstance(x, tuple) else x for name, x in changes.items()}
    with pytest.raises(error, match=message):
        function(**(queries() if function is prepare_queries else keys()) | changes, backend=backend)


def test_only_the_reference_takes_float64(transformed, assert_quantizes):
    given = {name: x.double() for name, x in queries().items()}
    call = partial(prepare_queries, **given)
    values, q_s = call(backend="reference")
    assert_quantizes(values, q_s / given["weights"], transformed(given["q"], given["cos"], given["sin"]))
    with pytest.raises(TypeError, match="q must have dtype"):
        call(backend="triton")
