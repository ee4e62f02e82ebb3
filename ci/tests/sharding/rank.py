"""One of the two processes of `test_sharding.py`. Takes its rank and a folder, and fails at the first wrong result."""

import contextlib
import datetime
import inspect
import os
import runpy
import sys
from pathlib import Path

os.environ["TRITON_INTERPRET"] = "1"

import pytest
import torch
import torch.distributed as dist
from calls import S0, S2, Call, P, R, accepted, each, flash_attention, mask, qkv, refused, triangle_attention
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_leaves, tree_map_only
from training import check_training

from kernel_shared import assert_close, interpreter
from kernel_shared.testing import compile_only_what_runs, watch_launches
from padded_attn import padded_attention


@contextlib.contextmanager
def no_collectives():
    """The group numbers its collectives. A dispatch mode could count them too, but would change the calls' route."""
    before = dist.group.WORLD._get_sequence_number_for_group()
    yield
    assert dist.group.WORLD._get_sequence_number_for_group() == before, "a collective ran"


def place(x, mesh, placements):
    if placements == [P]:
        return DTensor.from_local(x.detach(), mesh, placements)
    return distribute_tensor(x.detach().clone(), mesh, placements, src_data_rank=None)


def copy_arguments(call, mesh=None, widen=False):
    """New leaves, as DTensors if there is a mesh. One that is passed twice stays one."""
    copies = {}

    def copy(name, x):
        if id(x) not in copies:
            placed = mesh is not None and name in call.placements
            new = place(x, mesh, tree_leaves(call.placements[name])) if placed else x.detach().clone()
            new = new.double() if widen and new.is_floating_point() else new
            copies[id(x)] = new.requires_grad_(x.requires_grad)
        return copies[id(x)]

    return {name: tree_map_only(torch.Tensor, lambda x, n=name: copy(n, x), x) for name, x in call.arguments.items()}


def run(call, arguments, **options):
    """The results, and the gradients of the leaves."""
    leaves = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor) and x.requires_grad]
    writable = {id(x): x.clone() for x in (arguments[name] for name in call.written) if x.requires_grad}
    arguments = {name: writable.get(id(x), x) for name, x in arguments.items()}
    returned = call.function(**arguments, **options)
    results = [arguments[name] for name in call.written] or tree_leaves(returned)
    assert returned is None or all(x is y for x, y in zip(results, tree_leaves(returned), strict=True))
    roots = [x for x in results if x.requires_grad]
    seeds = [torch.randn(x.shape, generator=torch.Generator().manual_seed(1)).half().to(x.dtype) for x in roots]
    seeds = [
        place(seed, x.device_mesh, x.placements) if isinstance(x, DTensor) else seed
        for seed, x in zip(seeds, roots, strict=True)
    ]
    return results, leaves, torch.autograd.grad(roots, leaves, seeds) if roots else ()


def check_call(call, mesh, backend, function=None):
    # Float32 results of fp16 inputs are not as exact as their dtype, so they are compared with the same arithmetic.
    exact = all(getattr(x, "dtype", None) != torch.float16 for x in call.arguments.values())
    whole = copy_arguments(call, widen=exact)
    expected, _, expected_gradients = run(call, whole, backend="reference" if exact else backend)
    arguments = copy_arguments(call, mesh)
    with no_collectives(), pytest.MonkeyPatch.context() as patch:
        launched = []
        watch_launches(launched.append, patch)
        results, leaves, gradients = run(call._replace(function=function or call.function), arguments, backend=backend)
    if mesh.get_rank() == 0:
        assert bool(launched) == (backend == "triton")
    assert [x.placements for x in results] == [(placement,) for placement in call.results]
    for x, gradient in zip(leaves, gradients, strict=False):
        if x.placements != (R,) or R not in call.results:
            assert gradient.placements == ((P,) if x.placements == (R,) else x.placements)
    for actual, wanted in zip([*results, *gradients], [*expected, *expected_gradients], strict=True):
        assert_close(actual.detach().full_tensor(), wanted.detach())


def check_every_argument_is_handed_on(call, mesh):
    """A function calls itself on the shards, and could leave out an argument."""
    module = sys.modules[call.function.__module__]
    if module.__name__.startswith("padded_attn"):  # It hands on its records whole.
        return
    if call.function in (flash_attention, triangle_attention):  # They leave that to the function that they wrap.
        return
    signature, given = inspect.signature(call.function), set()

    def spy(*arguments, **keywords):
        given.update(signature.bind(*arguments, **keywords).arguments)
        return call.function(*arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, call.function.__name__, spy)
        run(call, copy_arguments(call, mesh), backend="reference")
    lost = set(signature.parameters) - given - {"k_embed"}  # Keys take a call of their own, as its queries.
    assert not lost, f"{call.function.__name__} does not hand {lost} on to its shards"


def check_dropout(mesh):
    """Each rank drops what a plain call on its shard would."""
    arguments = copy_arguments(Call(padded_attention, qkv(), each(S2)), mesh)
    torch.manual_seed(1)
    out = padded_attention(**arguments, dropout_p=0.5)
    torch.manual_seed(1)
    assert out.to_local().equal(padded_attention(*(x.to_local() for x in arguments.values()), dropout_p=0.5))


def check_mesh_of_four(rank):
    """Without communication, a rank needs no peers. Its shards must be those of the whole results."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=4)
    mesh = init_device_mesh("cpu", (2, 2))
    for of_q, of_keys in (([S0, S2], [S0, S2]), ([S0, S0], [S0, R]), ([S2, S2], [S2, R]), ([R, S2], [R, R])):
        call = Call(padded_attention, qkv(7, 4) | {"key_mask": mask(7, 9)}, {"q": of_q} | each(of_keys, "k v"))
        (expected,), _, expected_gradients = run(call, copy_arguments(call), backend="reference")
        (out,), _, gradients = run(call, copy_arguments(call, mesh), backend="reference")
        for actual, wanted in ((out, expected), (gradients[0], expected_gradients[0])):
            assert_close(actual.to_local(), place(wanted, mesh, of_q).to_local())
        assert list(gradients[1].placements) == [P if a != b else b for a, b in zip(of_q, of_keys, strict=True)]
    call = Call(padded_attention, qkv(8), {"q": [S0, S0]} | each([R, S0], "k v"))
    with pytest.raises(ValueError, match="batch of k do not line up"):
        run(call, copy_arguments(call, mesh))


def main(rank, folder):
    interpreter.install()
    compile_only_what_runs()
    timeout = datetime.timedelta(minutes=3)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2, timeout=timeout)
    mesh = init_device_mesh("cpu", (2,))
    with pytest.raises(AssertionError, match="a collective ran"), no_collectives():
        place(torch.ones(2), mesh, [S0]).full_tensor()

    torch.manual_seed(0)
    calls = accepted()
    for name, call in calls.items():
        for backend in ("reference", "triton"):
            print(name, backend, flush=True)
            check_call(call, mesh, backend)
        check_every_argument_is_handed_on(call, mesh)
    for name in ("softmax by batch", "rotary, swapped outputs"):
        print(name, "compiled", flush=True)
        compiled = torch.compile(calls[name].function, fullgraph=True, backend="aot_eager", dynamic=False)
        check_call(calls[name], mesh, "triton", compiled)
    for message, call in refused().items():
        with no_collectives(), pytest.raises(ValueError, match=message):
            call.function(**copy_arguments(call, mesh))
    check_dropout(mesh)
    check_training(mesh)
    runpy.run_path(str(Path(__file__).parents[3] / "examples" / "sharded_keys.py"))["check"](mesh)
    dist.barrier()
    dist.destroy_process_group()
    check_mesh_of_four(rank + 1)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
