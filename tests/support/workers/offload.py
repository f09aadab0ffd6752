"""Offload and the profiler on real ranks."""

import json
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from cases import case, run_cases
from parity import GPT_TASK, MLP_TASK, Task, adamw, assert_matches, clipped_sgd, merged, sgd, sharded
from swapping import compiled, engine_for, full_disk, swapped

from autostrategy import auto
from autostrategy.comm import world
from autostrategy.models.gpt import GPT

PIPELINED = {"pipeline_read": True, "pipeline_write": True}
BATCH = MLP_TASK.batches([8])[0]


@contextmanager
def shared_folder():
    group = world().group((0, 1))
    with tempfile.TemporaryDirectory() as own:
        yield Path(group.exchange(own, "the choice of a folder")[0])
        group.barrier("the end of the case")


@case(
    2,
    stage1=(1, adamw, {"optimizer": {"ratio": 0.5}}),
    stage2=(2, sgd, {"enable_overlap": True}),
    replicas=(2, clipped_sgd, {"degree": 1, "enable_overlap": True}),
    stage3=(3, adamw, {"optimizer": PIPELINED, "param": {"buffer_size": 17}}),
    prefetched=(3, clipped_sgd, {"enable_overlap": True}),
)
def merged_updates_through_files_match_one_device(stage, optimizer, fields):
    with shared_folder() as folder:
        assert_matches(MLP_TASK, merged(2, **swapped(folder, stage, **fields)), optimizer, sizes=(8, 8, 3))


@case(
    2,
    pipeline={"mesh": {"pp": 2}, "pipeline": {"schedule_mode": "ZBH1", "accumulate_steps": 2}},
    tensor={"mesh": {"mp": 2}, "recompute": {"enable": True}},
)
def a_tied_gpt_swaps_under_other_kinds_of_parallelism(strategy):
    task = Task(lambda: GPT(32, 16, 4, 2, 16), GPT_TASK.batch, GPT_TASK.loss)
    with shared_folder() as folder:
        assert_matches(task, strategy | swapped(folder, grad_bucket_size_numel=1500), clipped_sgd, sizes=(4, 4))


@case(2)
def a_folder_that_fails_on_one_rank_is_refused_on_all():
    with shared_folder() as folder:
        engine = compiled(engine_for(swapped(folder)), BATCH)
        with full_disk(world().rank == 1), pytest.raises(auto.StrategyError, match="rank 1 cannot make room"):
            engine.step(*BATCH)


@case(2)
def a_write_that_fails_on_one_rank_stops_all_until_a_checkpoint_is_loaded():
    with shared_folder() as folder:
        engine = engine_for(swapped(folder, stage=1))
        engine.step(*BATCH)
        engine.save(str(folder / "good"))
        engine.step(*BATCH)
        expected = engine.state_dict()
        with full_disk(world().rank == 1), pytest.raises(OSError, match=r"rank 1 cannot write .* half updated"):
            engine.step(*BATCH)
        for use in (engine.state_dict, lambda: engine.step(*BATCH), lambda: engine.save(str(folder / "bad"))):
            with pytest.raises(RuntimeError, match="load a checkpoint"):
                use()
        assert not list(folder.glob("*bad*"))
        engine.load(str(folder / "good"))
        engine.step(*BATCH)
        np.testing.assert_equal(engine.state_dict(), expected)


@case(2)
def ranks_park_their_shards_on_their_own():
    offloaded, plain = engine_for(sharded(3)), engine_for(sharded(3))
    for _ in range(2):
        offloaded.step(*BATCH)
        plain.step(*BATCH)
        if world().rank == 1:
            offloaded.offload_states()
    np.testing.assert_equal(offloaded.state_dict(), plain.state_dict())


@case(2)
def the_profiler_counts_gathers_and_traces_every_rank():
    with shared_folder() as folder:
        profiler = {"enable": True, "trace_path": str(folder / "trace.json")}
        engine = engine_for(merged(2, **sharded(3, grad_bucket_size_numel=160, enable_overlap=True), profiler=profiler))
        for _ in range(3):
            engine.step(*BATCH)
        # Four layers of 96, 156, 156 and 65 weights, the last padded; backward needs none of the first.
        found = {name: (event.count / 6, event.elements / 6) for name, event in engine.profiler.events.items()}
        assert found == {
            "forward_fetch_submit": (1, 96),
            "forward_prefetch_submit": (3, 378),
            "forward_fetch_wait": (4, 474),
            "forward_all_gather": (4, 474),
            "backward_fetch_submit": (1, 66),
            "backward_prefetch_submit": (2, 312),
            "backward_fetch_wait": (3, 378),
            "backward_all_gather": (3, 378),
            "swap_read": (0, 0),
            "swap_write": (0, 0),
        }
        world().group((0, 1)).barrier("the trace")
        spans = [span for span in json.loads((folder / "trace.json").read_text())["traceEvents"] if span["ph"] == "X"]
        for rank in (0, 1):
            own = [span for span in spans if span["pid"] == rank]
            actions = [(s["name"], s["args"]["micro_batch"]) for s in own if s["name"] in ("forward", "backward")]
            assert actions == 3 * [("forward", 0), ("backward", 0), ("forward", 1), ("backward", 1)]
            assert Counter(span["name"] for span in own)["forward_all_gather"] == 24
            assert len({span["tid"] for span in own}) == 3  # computing, gathering and reducing


if __name__ == "__main__":
    run_cases()
