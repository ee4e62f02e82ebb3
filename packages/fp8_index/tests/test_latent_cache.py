"""`write_latent_cache` writes the rows that it is told to, in either form, and no others."""

import pytest
import torch

from fp8_index import write_latent_cache
from fp8_index._cache import ops
from kernel_shared import testing
from kernel_shared.testing import assert_same_bits, scrambled, spread_out

SLOTS = [31, 0, 16, -1, 32, 2**40]


@pytest.fixture(autouse=True)
def _on_the_device(device):
    with device:
        yield


def tokens(latent_size=512, rope_size=64):
    x = torch.randn(len(SLOTS), latent_size + rope_size) * torch.linspace(-4, 4, latent_size + rope_size).exp()
    return x.split((latent_size, rope_size), 1)


@pytest.mark.quick
@pytest.mark.parametrize("pool", [(32,), (2, 16), (8, 4, 1)])
def test_the_engines_fp8_rows(backend, launched, assert_quantizes, pool):
    (latent, k_rope), cache = tokens(), torch.zeros(*pool, 656, dtype=torch.uint8)
    write_latent_cache(latent, k_rope, cache, torch.tensor(SLOTS), backend=backend)
    values, scales, rope = cache.view(32, 656)[SLOTS[:3]].split((512, 16, 128), 1)
    values = values.view(torch.float8_e4m3fn).unflatten(1, (4, 128))
    assert_quantizes(values, scales.view(torch.float32), latent[:3].double().unflatten(1, (4, 128)))
    assert_same_bits(rope.view(torch.bfloat16), k_rope[:3].bfloat16())
    assert cache.any(-1).sum() == 3
    assert launched == ["write_latent_cache_kernel"] * (backend == "triton")


@pytest.mark.parametrize(
    ("dtype", "sizes"), [(torch.bfloat16, (512, 64)), (torch.float16, (40, 6)), (torch.float32, (8, 0))]
)
def test_float_rows(backend, dtype, sizes):
    parts, cache = tokens(*sizes), torch.randn(2, 16, sum(sizes)).to(dtype)
    expected = cache.clone()
    expected.view(32, -1)[SLOTS[:3]] = torch.cat(parts, 1)[:3].to(dtype)
    write_latent_cache(*parts, cache, torch.tensor(SLOTS), backend=backend)
    assert_same_bits(cache, expected)


@pytest.mark.parametrize("relay", [scrambled, lambda x: spread_out(x, 0)], ids=["strides", "past 32 bits"])
def test_any_layout(relay):
    parts, slots, expected = tokens(), torch.tensor(SLOTS), torch.zeros(3, 8, 656, dtype=torch.uint8)
    cache = relay(expected)
    write_latent_cache(*map(scrambled, parts), cache, scrambled(slots), backend="triton")
    write_latent_cache(*parts, expected, slots, backend="reference")
    assert_same_bits(cache, expected)


def test_no_work(backend):
    parts, cache = tokens(), torch.zeros(4, 656, dtype=torch.uint8)
    write_latent_cache(*(x[:0] for x in parts), cache, torch.tensor(SLOTS)[:0], backend=backend)
    write_latent_cache(*parts, cache[:0], torch.tensor(SLOTS), backend=backend)
    write_latent_cache(*parts, cache, torch.full((6,), -1), backend=backend)
    assert not cache.any()


def test_compile_and_opcheck():
    parts, slots, (cache, expected) = tokens(), torch.tensor(SLOTS), torch.zeros(2, 32, 656, dtype=torch.uint8)
    testing.compiled(write_latent_cache)(*parts, cache := cache.clone(), slots)
    write_latent_cache(*parts, expected, slots, backend="reference")
    assert_same_bits(cache, expected)
    torch.library.opcheck(ops.WRITE_LATENT_CACHE.op, (*(x.clone() for x in parts), cache, slots))


@pytest.mark.parametrize(
    ("sizes", "cache", "error", "message"),
    [
        ((512, 64), lambda: torch.zeros(4, 512), ValueError, r"with W = 576, got \[4, 512\]"),
        ((512, 64), lambda: torch.zeros(4, 576).byte(), ValueError, "with W = 656"),
        ((512, 64), lambda: torch.zeros(4, 4, 2, 576), ValueError, r"or \[pages, P, 1, W\]"),
        ((256, 64), lambda: torch.zeros(4, 656).byte(), ValueError, "512 and 64 features for a uint8 cache, got 256"),
        ((512, 64), lambda: torch.zeros(4, 656).to(torch.float8_e4m3fn), TypeError, "cache must have dtype"),
        ((512, 64), lambda: torch.zeros(576).expand(4, 576), ValueError, "cache must not be expanded"),
    ],
)
def test_bad_arguments(backend, sizes, cache, error, message):
    with pytest.raises(error, match=message):
        write_latent_cache(*tokens(*sizes), cache(), torch.tensor(SLOTS), backend=backend)
