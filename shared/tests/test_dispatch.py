"""The choice of backend, and of the path through PyTorch."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from kernel_shared.copied import dispatch
from kernel_shared.copied.dispatch import is_traced, needs_grad, uses_triton
from kernel_shared.copied.launch_cache import find_call


@pytest.mark.parametrize(
    ("backend", "kind", "interpret", "expected"),
    [
        (None, "cuda", "0", True),
        (None, "cpu", "0", False),
        (None, "cpu", "1", True),
        (None, "meta", "1", False),
        ("triton", "cuda", "0", True),
        ("triton", "cpu", "1", True),
        ("reference", "cuda", "0", False),
        ("reference", "cpu", "1", False),
        ("reference", "mps", "0", False),
    ],
)
def test_backend_choice(monkeypatch, backend, kind, interpret, expected):
    monkeypatch.setenv("TRITON_INTERPRET", interpret)
    assert uses_triton(backend, torch.device(kind)) is expected


@pytest.mark.parametrize(
    ("backend", "kind", "message"),
    [
        ("cuda", "cuda", "backend must be 'triton', 'reference' or None, got 'cuda'"),
        ("triton", "cpu", "needs CUDA tensors, got tensors on cpu"),
        ("triton", "meta", "got tensors on meta"),
        (None, "mps", "got tensors on mps; backend='reference' runs on any device"),
    ],
)
def test_refusals(monkeypatch, backend, kind, message):
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(ValueError, match=message):
        uses_triton(backend, torch.device(kind))


def test_a_gpu_call_without_triton_does_not_fall_back(monkeypatch):
    monkeypatch.setattr(dispatch, "_TRITON_INSTALLED", False)
    with pytest.raises(ImportError, match="needs Triton, which is not installed"):
        uses_triton(None, torch.device("cuda"))


def test_every_copy_gets_a_valid_namespace_of_its_own():
    packages = ["rotary", "a.b_c", "a_b.c", "a_b_c", "_private", "9lives", "my-kernels.rotary", "größe"]
    namespaces = [dispatch._namespace(package) for package in packages]
    assert namespaces[0] == "rotary"
    assert len(set(namespaces)) == len(packages)
    assert all(name.isascii() and name.isidentifier() and not name.startswith("_") for name in namespaces)


def test_plain_tensors_and_parameters_are_launched_directly():
    assert not is_traced(torch.ones(2))
    assert not is_traced(torch.nn.Parameter(torch.ones(2)))


def test_subclasses_go_through_the_operator():
    class Logged(torch.Tensor):
        pass

    assert is_traced(torch.ones(2), None, 1.0, torch.ones(2).as_subclass(Logged))


def test_lazily_negated_views_go_through_the_operator():
    assert is_traced(torch.ones(2), torch.ones(2, dtype=torch.cfloat).conj().imag)


@pytest.mark.parametrize(
    "transform",
    [torch.vmap, lambda function: torch.compile(function, backend="eager", fullgraph=True)],
    ids=["vmap", "compile"],
)
def test_transforms_are_noticed(transform):
    assert transform(lambda x: x + is_traced(x))(torch.zeros(2)).tolist() == [1, 1]


def test_forward_mode_is_noticed():
    with forward_ad.dual_level():
        assert is_traced(torch.ones(2))


def test_batched_gradients_take_neither_a_direct_launch_nor_a_shortcut():
    leaf, seen = torch.ones(2, requires_grad=True), []
    result = leaf * 2
    result.register_hook(lambda gradient: seen.append((is_traced(gradient), find_call(None, (gradient,), ())[0])))
    torch.autograd.grad(result, leaf, torch.eye(2), is_grads_batched=True)
    assert seen == [(True, None)]


def test_a_recorded_graph_is_noticed():
    graph = make_fx(lambda x: x + is_traced(x))(torch.zeros(2))
    assert graph(torch.zeros(2)).tolist() == [1, 1]


def test_needs_grad():
    plain, leaf = torch.ones(2), torch.ones(2, requires_grad=True)
    assert needs_grad(plain, None, leaf)
    assert not needs_grad(plain, None)
    with torch.no_grad():
        assert not needs_grad(leaf)
    with forward_ad.dual_level():
        assert needs_grad(plain)


def test_needs_grad_where_vmap_hides_it():
    assert torch.vmap(lambda x: x + needs_grad(x))(torch.zeros(2, requires_grad=True)).tolist() == [1, 1]
