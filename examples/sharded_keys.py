"""Attention over keys that are sharded across two ranks, merged by the log-sum-exp of each rank's logits.

    python examples/sharded_keys.py

It takes two GPUs if there are two, and otherwise two processes on the CPU. It checks the result and the gradients
against attention over all the keys.
"""

import tempfile

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from padded_attn import padded_attention

RANKS = 2


def merge(outs: Tensor, lses: Tensor) -> Tensor:
    """`outs` is `[ranks, B, S, H, V]`. Each counts by its share of the softmax's denominator."""
    sees_no_key = lses.isneginf().all(0)  # Every rank gave such a query zeros, and the softmax would make them NaN.
    shares = lses.masked_fill(sees_no_key, 0).softmax(0)
    return (shares[..., None] * outs).sum(0).to(outs.dtype)


def attend_to_sharded_keys(q: DTensor, k: DTensor, v: DTensor, key_mask: DTensor) -> Tensor:
    """q is replicated, and the others are sharded over their tokens. Every rank gets the whole result."""
    own_q = q.to_local(grad_placements=[Partial()])  # Each rank's keys give q a part of its gradient.
    results = padded_attention(own_q, k.to_local(), v.to_local(), key_mask.to_local(), return_lse=True)
    outs, lses = (DTensor.from_local(x[None], q.device_mesh, [Shard(0)]).full_tensor() for x in results)
    return merge(outs, lses)


def check(mesh: DeviceMesh) -> None:
    torch.manual_seed(0)
    q, grad = torch.randn(2, 3, 16, 2, 32).to(mesh.device_type)
    k, v = torch.randn(2, 3, 64, 2, 32).to(mesh.device_type)
    key_mask = torch.arange(64, device=q.device) < torch.tensor([[64], [20], [0]], device=q.device)

    whole = [x.clone().requires_grad_() for x in (q, k, v)]
    expected = padded_attention(whole[0], whole[1], whole[2], key_mask)
    expected.backward(grad)

    placed = ((q, Replicate()), (k, Shard(1)), (v, Shard(1)))
    shards = [distribute_tensor(x.requires_grad_(), mesh, [placement]) for x, placement in placed]
    out = attend_to_sharded_keys(shards[0], shards[1], shards[2], distribute_tensor(key_mask, mesh, [Shard(1)]))
    out.backward(grad)

    torch.testing.assert_close(out, expected)
    for shard, x in zip(shards, whole, strict=True):
        assert isinstance(shard.grad, DTensor)
        torch.testing.assert_close(shard.grad.full_tensor(), x.grad)
    if mesh.get_rank() == 0:
        print(f"{mesh.size()} ranks match one, with a largest error of {(out - expected).abs().max():.1e}")


def run_rank(rank: int, folder: str, device: str) -> None:
    if device == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=rank, world_size=RANKS)
    check(init_device_mesh(device, (RANKS,)))
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        device = "cuda" if torch.cuda.device_count() >= RANKS else "cpu"
        torch.multiprocessing.start_processes(run_rank, (folder, device), RANKS)  # type: ignore[attr-defined]
