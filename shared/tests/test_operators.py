"""Prepared calls and operators, on a toy operation: factor * x[1:] + offset."""

from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl

from kernel_shared import testing
from kernel_shared.copied import launch_cache
from kernel_shared.copied.launch_cache import find_call, prepare_call
from kernel_shared.copied.operators import Backward, Operator
from kernel_shared.repeated_calls import assert_every_parameter_counts


class Options(NamedTuple):
    factor: float
    offset: float = 0.0
    backend: str | None = None


@triton.jit
def affine_kernel(x, out, size, factor, offset, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    tl.store(out + index, tl.load(x[0] + index * x[1], index < size) * factor + offset, index < size)


def forward(recorder, x, out, options):
    recorder.launch(affine_kernel, 1, (x[1:], x.stride(0)), out, len(out), options.factor, options.offset, BLOCK=16)


def in_place(recorder, x, out, options):
    recorder.mark_written(out)
    forward(recorder, recorder.contiguous(x), out, options)


def copying_behind_the_recorder(recorder, x, out, options):
    forward(recorder, x.contiguous(), out, options)


def operator(schema, **options):
    return Operator(
        schema,
        function="affine",
        options=Options,
        outputs=lambda x, _: (x.new_empty(len(x) - 1),),
        launcher=f"{__name__}:forward",
        **options,
    )


AFFINE = operator(
    "affine(Tensor x, float factor, float offset=0.) -> Tensor",
    gradient=Backward(lambda *_: None, lambda ctx, g: [torch.nn.functional.pad(g * ctx.options.factor, (1, 0))], 1),
)


def affine(x, factor, offset=0.0, backend=None):
    return AFFINE((x,), Options(factor, offset, backend))[0]


def test_a_prepared_call_sees_new_data_and_every_layout(device):
    with testing.recorded_preparations() as prepared:
        for layout in (torch.clone, testing.scrambled, lambda x: x[1:], lambda x: x[4:]) * 2:
            x = layout(torch.randn(12, device=device))
            testing.assert_same_bits(affine(x, 2.0), 2 * x[1:])
    assert len(prepared) == 4


@pytest.mark.parametrize("wrap", [lambda function: function, testing.compiled])
def test_gradients_and_default_arguments(device, wrap):
    x, function = torch.randn(5, device=device), wrap(affine)
    for offset in (0.0, 1.0, 0.0):
        out, grad = testing.output_and_grads(lambda x, offset=offset: function(x, 2.0, offset), [x], x[1:])
        testing.assert_same_bits([out, grad[1:]], [2 * x[1:] + offset, 2 * x[1:]])
    with torch.no_grad():
        assert not function(x.requires_grad_(), 2.0).requires_grad


def test_compiled_autograd_after_an_eager_forward_pass(device):
    x = torch.randn(5, device=device, requires_grad=True)
    loss = affine(x, 2.0).sum()
    torch.compiler.reset()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    assert x.grad.tolist() == [0, 2, 2, 2, 2]


def test_a_tensor_on_another_device_never_reaches_a_launch(device):
    """An exported graph calls its operator with no checks."""
    tensors = (torch.ones(5, device=device), torch.ones(4, device="meta"))
    with pytest.raises(ValueError, match=r"every tensor must be on .* got one on meta"):
        prepare_call(None, f"{__name__}:in_place", tensors, (), Options(1.0))


def test_an_option_that_the_schema_lacks_is_refused():
    with pytest.raises(TypeError, match=r"lacks \['offset'\]"):
        operator("forgetful(Tensor x, float factor) -> Tensor")


def test_the_check_of_parameters_finds_one_that_the_key_lacks(device):
    def forgetful(x, factor, backend):
        key, call = find_call(forgetful, (x,), ())
        return (call or AFFINE.prepare(key, (x,), Options(factor)))(x)

    x = torch.randn(5, device=device)
    assert_every_parameter_counts(affine, {"x": x, "factor": 2.0}, {"x": -x, "factor": 3.0, "offset": 1.0})
    with pytest.raises(AssertionError):
        assert_every_parameter_counts(forgetful, {"x": x, "factor": 2.0}, {"x": -x, "factor": 3.0})


def test_a_launcher_cannot_copy_behind_the_recorder(device):
    x = torch.randn(10, device=device)[::2]
    with pytest.raises(RuntimeError, match="must allocate and copy through its Recorder"):
        prepare_call(None, f"{__name__}:copying_behind_the_recorder", (x,), (x[1:].clone(),), Options(1.0))


def test_a_call_that_writes_is_repeated_only_where_nothing_new_overlaps(device):
    memory, options = torch.randn(64, device=device), Options(2.0)
    x, out = memory[:16:2], memory[32:39]
    key, _ = find_call(in_place, (x, out), options)
    prepare_call(key, f"{__name__}:in_place", (x, out), (), options)(x, out)
    assert out._version == 1
    testing.assert_same_bits(out, 2 * x[1:])
    assert find_call(in_place, (x, memory[48:55]), options)[1] is not None
    assert find_call(in_place, (x, memory[4:11]), options) == (key, None)


@pytest.mark.parametrize(
    ("tensor", "options"), [([1.0], (1,)), (torch.eye(2).to_sparse(), (1,)), (torch.ones(2), ([],))]
)
def test_odd_arguments_have_no_key(tensor, options):
    assert find_call(affine, (tensor,), options) == (None, None)


def test_the_cache_is_bounded(device, monkeypatch):
    monkeypatch.setattr(launch_cache, "_MOST_CALLS", 3)
    for size in range(2, 10):
        affine(torch.ones(size, device=device), 2.0)
        assert 1 <= len(launch_cache.CALLS) <= 3


@pytest.mark.gpu
def test_a_profiler_hears_of_repeated_launches(device):
    x, names = torch.randn(5, device=device), []
    affine(x, 2.0)
    hooks, hook = triton.knobs.runtime.launch_enter_hook, lambda launch: names.append(launch.get()["name"])
    hooks.add(hook)
    try:
        testing.assert_same_bits(affine(x, 2.0), 2 * x[1:])
    finally:
        hooks.remove(hook)
    affine(x, 2.0)
    assert names == ["affine_kernel"]
