"""Runs every operation on every rank, and prints `passed NAME` for each case."""

import os
import resource
import sys
import tempfile
import threading
import time
import tracemalloc
from pathlib import Path

import numpy as np
import paddle
import psutil
import pytest

from autostrategy.comm import PeerError, launched, world
from autostrategy.comm.transport.segment import SWITCH

DTYPES = ["float16", "bfloat16", "float32", "float64", "int8", "uint8", "int16", "int32", "int64", "bool"]
CASES = []


def case(function):
    CASES.append(function)
    return function


def everyone(thread="main"):
    return world().group(tuple(range(world().size)), thread)


def values(rank, shape, dtype="float32"):
    """Small whole numbers, whose sums are exact in every dtype."""
    numbers = np.random.default_rng(rank).integers(0, 2 if dtype == "bool" else 20, shape)
    return np.asarray(numbers, "float32")


def tensor(array, dtype="float32"):
    return paddle.to_tensor(array).cast(dtype)


def check(actual, expected):
    if actual.dtype == paddle.bool:
        expected = expected != 0
    assert list(actual.shape) == list(np.shape(expected))
    np.testing.assert_array_equal(actual.cast("float32").numpy(), expected)


def same_everywhere(group, array):
    assert len({theirs.tobytes() for (theirs,) in group.gather_arrays([array], "compare")}) == 1


@case
def the_world_is_the_launchers():
    assert launched() == (world().rank, world().size)
    assert world().size == int(os.environ.get("PADDLE_TRAINERS_NUM", 1))
    assert world() is world() and everyone() is everyone() and everyone() is not everyone("other")


@case
def all_reduce_is_right_for_every_dtype_and_shape():
    group = everyone()
    for dtype in DTYPES:
        for shape in [(), (0,), (1,), (3, 5), (10007,)]:
            for op, reference in [("sum", np.sum), ("max", np.max)]:
                mine = tensor(values(group.rank, shape, dtype), dtype)
                group.all_reduce(mine, "reduce", op)
                check(mine, reference([values(rank, shape, dtype) for rank in range(group.size)], axis=0))


@case
def all_to_all_delivers_parts_of_any_length():
    group = everyone()
    for dtype, longest in [*((dtype, 9) for dtype in DTYPES), ("float32", 1_500_000)]:
        sizes = np.random.default_rng(longest).integers(1, longest, (group.size, group.size))
        sent = [values(rank, sizes[rank].sum(), dtype) for rank in range(group.size)]
        parts = [np.split(flat, row.cumsum())[group.rank] for flat, row in zip(sent, sizes)]
        check(group.all_to_all(tensor(sent[group.rank], dtype), sizes, "parts"), np.concatenate(parts))


@case
def all_reduce_leaves_identical_bits():
    group = everyone()
    for dtype, tolerance in [("float32", 1e-5), ("float16", 1e-2), ("bfloat16", 8e-2)]:
        for length in (31, 401, 2_200_003):
            parts = [tensor(np.random.default_rng(r).standard_normal(length, "f"), dtype) for r in group.ranks]
            expected = sum(part.cast("float32").numpy() for part in parts)
            group.all_reduce(parts[group.rank], "reduce")
            assert np.abs(parts[group.rank].cast("float32").numpy() - expected).max() < tolerance
            same_everywhere(group, parts[group.rank].numpy())


@case
def float16_keeps_its_smallest_values():
    group = everyone()
    for length in (1, 6000):
        mine = paddle.to_tensor(np.full(length, 2.0**-24, "float16"))
        group.all_reduce(mine, "reduce")
        np.testing.assert_array_equal(mine.numpy(), np.full(length, group.size * 2.0**-24, "float16"))


@case
def non_finite_values_reach_every_rank():
    group = everyone()
    for dtype in ("float16", "bfloat16", "float32"):
        for length, op in [(2, "sum"), (2, "max"), (6000, "sum"), (6000, "max")]:
            array = np.ones(length, "float32")
            if group.rank == group.size - 1:
                array[:2] = np.nan, np.inf
            mine = tensor(array, dtype)
            group.all_reduce(mine, "reduce", op)
            np.testing.assert_array_equal(mine.cast("float32").numpy()[:2], [np.nan, np.inf])


@case
def a_slice_of_a_buffer_is_written_in_place():
    group = everyone()
    buffer = paddle.ones([9000])
    group.all_reduce(buffer[7:8000], "reduce")
    check(buffer, np.array([1] * 7 + [group.size] * 7993 + [1] * 1000))


@case
def reduce_scatter_and_all_gather_work_in_place():
    group = everyone()
    for dtype, length in [*((d, n) for d in DTYPES for n in (0, 2, 5000)), ("float32", 1_100_001)]:
        shape = (group.size * length,)
        total = sum(values(rank, shape, dtype) for rank in group.ranks)
        flat = tensor(values(group.rank, shape, dtype), dtype)
        own = group.reduce_scatter(flat, "scatter")
        check(own, total[group.rank * length : (group.rank + 1) * length])
        assert not length or own.data_ptr() == flat.data_ptr() + group.rank * length * flat.element_size()
        group.all_gather(flat, own, "gather")
        check(flat, total)


@case
def all_gather_takes_a_separate_shard():
    group = everyone()
    for dtype in DTYPES:
        for shape in [(), (2, 3)]:
            out = tensor(np.zeros((group.size, *shape)), dtype)
            group.all_gather(out, tensor(values(group.rank, shape, dtype), dtype), "gather")
            check(out, np.stack([values(rank, shape, dtype) for rank in group.ranks]))


@case
def broadcast_works_from_every_root():
    group = everyone()
    for index, dtype in enumerate(DTYPES):
        for shape in [(), (0, 2), (4, 3)]:
            mine = tensor(values(group.rank, shape, dtype), dtype)
            group.broadcast(mine, index % group.size, "broadcast")
            check(mine, values(index % group.size, shape, dtype))


@case
def exchange_carries_json_of_any_size():
    group = everyone()
    assert group.exchange({"é": [group.rank]}, "talk") == [{"é": [rank]} for rank in group.ranks]
    assert group.exchange(None, "talk") == [None] * group.size
    assert group.exchange(str(group.rank) * 9_000_000, "talk") == [str(r) * 9_000_000 for r in group.ranks]


@case
def gather_arrays_takes_ragged_lists():
    def arrays(rank):
        kinds = [
            np.arange(12.0).reshape(3, 4).T,
            np.array(True),
            np.zeros((0, 3), "int16"),
            np.ones(rank, "e"),
        ]
        return kinds[rank - 1 :] if rank else []

    group = everyone()
    for rank, theirs in enumerate(group.gather_arrays(arrays(group.rank), "gather")):
        assert len(theirs) == len(arrays(rank))
        for actual, expected in zip(theirs, arrays(rank)):
            np.testing.assert_array_equal(actual, expected, strict=True)
    assert group.gather_arrays([], "gather") == [[]] * group.size


@case
def traffic_and_scratch_follow_the_ring_formulas():
    group = everyone()
    flat = paddle.zeros([group.size << 22])
    share = 4 * flat.size * (group.size - 1) // group.size
    before = world().sent_bytes
    tracemalloc.start()
    own = group.reduce_scatter(flat, "scatter")
    assert world().sent_bytes - before == share
    group.all_gather(flat, own, "gather")
    assert world().sent_bytes - before == 2 * share
    group.all_reduce(flat, "reduce")
    assert world().sent_bytes - before == 4 * share
    assert tracemalloc.get_traced_memory()[1] < 5 << 20
    tracemalloc.stop()


@case
def a_host_sends_no_more_than_is_counted():
    """Only between two namespaces, where the link carries nothing else."""

    def transmitted():
        everyone().barrier("measure")
        count = psutil.net_io_counters(pernic=True)["veth0"].bytes_sent
        everyone().barrier("measured")
        return count

    if os.environ.get("PADDLE_NNODES") != "2":
        return
    group = world().group((0, world().size - 1)) if world().rank in (0, world().size - 1) else None
    flat = paddle.zeros([1 << 22])
    for operation, share in [
        (lambda: group.reduce_scatter(flat, "scatter"), 0.5),
        (lambda: group.all_gather(flat, flat[group.rank << 21 : (group.rank + 1) << 21], "gather"), 0.5),
        (lambda: group.all_reduce(flat.cast("float16"), "reduce"), 0.5),
        (lambda: group.all_reduce(flat, "reduce"), 1),
    ]:
        before = transmitted()
        if group:
            operation()
        assert transmitted() - before == pytest.approx(share * 4 * flat.size, rel=0.1)


def segments_made_by_a_sum(thread):
    def mapped():
        return sum("/memfd:autostrategy-" in each.path for each in psutil.Process().memory_maps(grouped=False))

    before, mine = mapped(), paddle.ones([5000])
    everyone(thread).all_reduce(mine, "reduce")
    check(mine, np.full(5000, world().size))
    return mapped() - before


@case
def only_ranks_of_one_host_share_memory():
    expected = os.environ.get(SWITCH) != "0" and os.environ.get("PADDLE_NNODES") != "2" and world().size > 1
    assert segments_made_by_a_sum("new") == expected


@case
def all_turn_to_gloo_when_one_cannot_share():
    limits, setting = resource.getrlimit(resource.RLIMIT_FSIZE), os.environ.get(SWITCH, "")
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    assert segments_made_by_a_sum("no room") == 0
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    if world().rank == world().size - 1:
        os.environ[SWITCH] = "0"
    assert segments_made_by_a_sum("unwilling") == 0
    os.environ[SWITCH] = setting


@case
def meetings_leave_nothing_behind():
    group = everyone()
    group.barrier("warm up")
    tracemalloc.start()
    for index in range(1000):
        group.barrier(f"step {index}")
    assert tracemalloc.get_traced_memory()[0] < 10_000
    tracemalloc.stop()


@case
def subgroups_need_only_their_members():
    rank, size = world().rank, world().size
    for ranks in [(size - 1, 0)[:size], tuple(range(1, size)), (rank,)]:
        if rank in ranks:
            group, mine = world().group(ranks), paddle.full([3000], rank + 1.0)
            assert group.rank == ranks.index(rank)
            group.all_reduce(mine, "reduce")
            check(mine, np.full(3000, sum(ranks) + len(ranks)))


@case
def threads_connect_and_run_at_once():
    def work(name):
        for step in range(20):
            mine = paddle.full([5000], float(step))
            everyone(name).all_reduce(mine, name)
            check(mine, np.full(5000, step * world().size))
        return threading.current_thread()

    names = ["a", "b"] if world().rank % 2 else ["b", "a"]
    futures = [world().thread(name).submit(lambda name=name: work(name)) for name in names]
    assert len({work("main"), *(future.result() for future in futures)}) == 3
    with pytest.raises(ZeroDivisionError):
        world().thread("a").submit(lambda: 1 / 0).result()


@case
def links_carry_tensors_both_ways_in_order():
    rank, last = world().rank, world().size - 1
    if last == 0 or rank not in (0, last):
        return
    out, back = world().link(rank, last - rank), world().link(last - rank, rank)
    shapes = [(), (0,), (300, 1801), (3,)]
    for index, dtype in enumerate(DTYPES):
        out.send_later([tensor(values(rank + index, shape, dtype), dtype) for shape in shapes], dtype)
    for index, dtype in enumerate(DTYPES):
        received = [tensor(np.zeros(shape), dtype) for shape in shapes]
        back.recv(received, dtype)
        for actual, shape in zip(received, shapes):
            check(actual, values(last - rank + index, shape, dtype))
    out.flush()
    folder = tempfile.TemporaryDirectory()
    ready = world().group((0, last)).exchange(f"{folder.name}/ready", "the flag")[0]
    if rank == 0:
        out.send([paddle.ones([2])], "late")
        assert Path(ready).exists(), "a send waits for its receiver"
        out.send_later([paddle.ones([2])], "this")
        with pytest.raises(PeerError, match="different operations"):
            out.flush()
    else:
        time.sleep(0.5)
        Path(ready).touch()
        back.recv([paddle.zeros([2])], "late")
        with pytest.raises(PeerError, match="different operations"):
            back.recv([paddle.zeros([2])], "that")


@case
def different_operations_are_refused_on_every_rank():
    group = everyone()
    if group.size == 1:
        return
    odd = group.rank == group.size - 1
    mine = paddle.ones([4])
    with pytest.raises(PeerError, match=rf'(?s)"gradients".*rank {group.size - 1}: "loss"'):
        group.all_reduce(mine, "loss" if odd else "gradients")
    with pytest.raises(PeerError, match=r"(?s)4 float32.*0 float32"):
        group.all_reduce(paddle.ones([0]) if odd else mine, "gradients")
    with pytest.raises(PeerError, match="different operations"):
        group.barrier("long " * 100 + str(odd))
    large = paddle.ones([5000])
    with pytest.raises(PeerError, match="different operations"):
        group.barrier("gradients") if odd else group.all_reduce(large, "gradients")
    for each in (mine, large):
        group.all_reduce(each, "gradients")
        check(each, np.full(each.shape, group.size))


@case
def bad_arguments_are_refused_before_anything_is_sent():
    group = everyone()
    for call in [
        lambda: group.all_reduce(paddle.ones([2]), "x", op="min"),
        lambda: group.all_reduce(paddle.ones([4, 4])[:, 1:3], "x"),
        lambda: group.reduce_scatter(paddle.ones([group.size, 2]), "x"),
        lambda: group.all_gather(paddle.ones([1]), paddle.ones([2]), "x"),
        lambda: group.broadcast(paddle.ones([1]), group.size, "x"),
        lambda: group.gather_arrays([np.array([None])], "x"),
        lambda: world().group((world().rank, world().size)),
        lambda: world().link(world().rank, world().rank),
    ]:
        with pytest.raises(ValueError):
            call()


@case
def static_mode_is_left_as_it_is():
    first, second = paddle.ones([2400]), paddle.ones([2400])
    paddle.enable_static()
    everyone().reduce_scatter(first, "scatter")
    world().thread("static").submit(lambda: everyone().all_reduce(second, "reduce")).result()
    assert world().thread("static").submit(lambda: (second + 1).numpy()[0]).result() == world().size + 1
    assert len(everyone().gather_arrays([np.ones(2)], "gather")) == world().size
    assert not paddle.in_dynamic_mode()
    paddle.disable_static()
    check(second, np.full(2400, world().size))


@case
def a_timeout_says_who_waited_for_whom():
    group, late = everyone("impatient"), world().size - 1
    if late == 0:
        return
    group.barrier("start")
    if group.rank != late:
        world().timeout = 1 if group.rank else 1.5
        with pytest.raises(PeerError, match=rf'waited 1.* s for rank {late} in "saving".*`timeout` field'):
            group.barrier("saving")
        with pytest.raises(PeerError, match="given up"):
            group.barrier("saving")
        world().timeout = 1800
    everyone().barrier("end")


if __name__ == "__main__":
    for function in CASES:
        if not sys.argv[1:] or function.__name__ in sys.argv[1:]:
            function()
            print("passed", function.__name__)
