"""A prepared schedule shares out the work evenly, and no schedule changes a result."""

import pytest
import torch

from fp8_index import fp8_index, fp8_index_topk, prepare_schedule
from fp8_index._score import ops, tuning
from kernel_shared import testing
from kernel_shared.testing import assert_same_bits, recorded_preparations, runs_hopper_kernels, scrambled

LARGEST, SMALLEST = 2**31 - 1, -(2**31)
OPTIONS = {"causal": True, "max_q_seqlen": 4, "backend": "triton"}


def schedule_of(batch, max_q_seqlen=4):
    heads = batch["q"].shape[1]
    return prepare_schedule(batch["cu_seqlen_q"], batch["k_seqlens"], heads, max_q_seqlen, backend="triton")


def assert_changes_nothing(batch, *schedules):
    """Fresh memory holds NaN in these tests, so with a trimmed tail, both a missing and a stray write would show."""
    options = OPTIONS | {"return_row_k_seqlens": True, "trim_causal_tail": True}
    expected = fp8_index(**batch, **options)
    for schedule in schedules:
        assert_same_bits(fp8_index(**batch, **options, schedule=schedule), expected)


@pytest.fixture(params=["PORTABLE", "HOPPER_NARROW", "HOPPER_DIRECT_PREFILL"])
def batch(request, device, make_batch, monkeypatch):
    """Several tiles in a request, and requests without queries and without keys."""
    if request.param != "PORTABLE" and not runs_hopper_kernels(device):
        pytest.skip("needs Hopper")
    row = getattr(tuning, request.param)._replace(fewest_steps=1)
    monkeypatch.setattr(tuning, "select_tiles", lambda *_: row)
    return make_batch((5, 0, 2, 1), (140, 9, 0, 70), size=64)


@pytest.mark.quick
def test_a_fresh_schedule(batch):
    assert_changes_nothing(batch, schedule_of(batch), scrambled(schedule_of(batch)))


def test_stale_and_mismatched_schedules(batch, make_batch):
    others = [((1, 1, 5, 1), (9, 140, 70, 3)), ((40,), (900,)), ((1,) * 9, (300,) * 9), ((), ())]
    assert_changes_nothing(batch, *[schedule_of(make_batch(*lengths), 1) for lengths in others])


@pytest.mark.parametrize(
    "splits",
    [
        [],
        [[2, 1, 1]],
        [[0, 0, 0]] * 4,
        [[LARGEST] * 3, [SMALLEST] * 3] * 2,
        [[0, 0, 0], [3, 0, 3], [0, 1, 3], [0, 0, 3]],
        [[0, 0, 0], [0, 0, LARGEST], [0, LARGEST, 3], [1, 0, 3], [3, -1, -1]],
        [[0, 0, 0], [0, 0, 2**26 + 2], [2, 0, 1], [3, 0, LARGEST]],
    ],
    ids=["empty", "one", "zeros", "extremes", "backwards", "missing tiles", "missing steps"],
)
def test_garbage(device, batch, splits):
    assert_changes_nothing(batch, torch.tensor(splits, dtype=torch.int32, device=device).view(-1, 3))


def test_random_garbage(device, make_batch):
    schedules = torch.randint(-1, 5, (8, 5, 3), dtype=torch.int32, device=device)
    assert_changes_nothing(make_batch((6, 1, 0, 3), (70, 33, 9, 40)), *schedules)


@pytest.mark.parametrize("boundaries", [[2, 3, 4, 7], [-4, 3, 4, 2**40], [0, 6, 2, 8], [0, 2, 0, 0], [99, 3, 4, 10]])
def test_bad_boundaries(device, make_batch, boundaries):
    batch = make_batch()
    stale = schedule_of(batch)
    batch["cu_seqlen_q"] = torch.tensor(boundaries, device=device)
    assert_changes_nothing(batch, stale, schedule_of(batch))


def test_more_requests_than_one_survey_reads(device, make_batch):
    batch = make_batch([int(request % 29 == 0) for request in range(300)], [request % 40 for request in range(300)])
    batch["cu_seqlen_q"][[100, 270, 300]] = torch.tensor([6, 11, 3], device=device)
    assert_changes_nothing(batch, schedule_of(batch))


def test_the_shares_are_equal(device, monkeypatch):
    monkeypatch.setattr(tuning, "select_tiles", lambda *_: tuning.PORTABLE)
    boundaries, lengths = torch.tensor([0, 2, 2, 3], device=device), torch.tensor([6400, 99, 3200], device=device)
    request, tile, step = prepare_schedule(boundaries, lengths, 64, 2, backend="triton").cpu().T
    # A tile has one query, and takes two steps to load and one for every 32 keys.
    positions = torch.tensor([0, 404, 404, 506])[request] + 202 * tile + step
    share = max(-(-506 // len(positions)), tuning.PORTABLE.fewest_steps)
    assert positions.tolist() == [min(program * share, 506) for program in range(len(positions))]


@pytest.mark.parametrize(("workspace_bytes", "used"), [(1 << 20, True), (5 * 80 * 4, False)])
def test_topk_uses_it_for_a_single_window(make_batch, workspace_bytes, used):
    batch = make_batch()
    options, schedule = OPTIONS | {"k": 8, "workspace_bytes": workspace_bytes}, schedule_of(batch)
    with recorded_preparations() as prepared:
        chosen = fp8_index_topk(**batch, **options, schedule=schedule)
    assert_same_bits(chosen, fp8_index_topk(**batch, **options))
    first = prepared[0].launches[0]
    assert (first.arguments[first.kernel.arg_names.index("schedule")] is not None) == used


def step(batch, queries, backend):
    schedule = prepare_schedule(batch["cu_seqlen_q"], batch["k_seqlens"], batch["q"].shape[1], queries, backend=backend)
    options = {"max_q_seqlen": queries, "causal": True, "schedule": schedule, "backend": backend}
    return fp8_index(**batch, **options), fp8_index_topk(**batch, k=8, **options)


def test_compile(make_batch, backend):
    compiled = testing.compiled(step)
    for q_lens, k_lens in (((3, 2, 6), (70, 33, 9)), ((4, 3, 1, 5), (5, 99, 0, 8))):
        arguments = make_batch(q_lens, k_lens), max(q_lens), backend
        assert_same_bits(compiled(*arguments), step(*arguments))


def test_opcheck(make_batch):
    batch = make_batch()
    results = torch.library.opcheck(ops.PREPARE_SCHEDULE.op, (batch["cu_seqlen_q"], batch["k_seqlens"], 16, 4))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.gpu
def test_a_graph_sees_new_lengths(make_batch):
    batch, later = make_batch(), make_batch((1, 8, 1), (12, 79, 40))
    graph, results = testing.captured(lambda: step(batch, 8, "triton"))
    for name, tensor in later.items():
        batch[name].copy_(tensor)
    graph.replay()
    assert_same_bits(results, step(later, 8, "triton"))


def test_refusals(make_batch, backend):
    batch = make_batch()
    schedule, boundaries, lengths = schedule_of(batch), batch["cu_seqlen_q"], batch["k_seqlens"]
    with pytest.raises(TypeError, match="schedule must have dtype"):
        fp8_index(**batch, schedule=schedule.long(), backend=backend)
    with pytest.raises(ValueError, match="schedule must have shape"):
        fp8_index_topk(**batch, k=1, schedule=schedule[:, :2], backend=backend)
    with pytest.raises(ValueError, match="cu_seqlen_q must have shape"):
        prepare_schedule(lengths, lengths, 16, backend=backend)
    with pytest.raises(ValueError, match="heads must be at least 1"):
        prepare_schedule(boundaries, lengths, 0, backend=backend)
