import json

import pytest
from parity import MLP_TASK, adamw, assert_matches, sharded
from swapping import swapped

from autostrategy import auto
from autostrategy.runtime.profiler import events

BATCH = MLP_TASK.batches([4])[0]
WEIGHTS = 473


def test_swaps_are_counted_printed_and_reset(tmp_path, capsys):
    engine = assert_matches(MLP_TASK, swapped(tmp_path, stage=1) | {"profiler": {"enable": True}}, adamw, sizes=(4, 4))
    events = engine.profiler.events
    assert events["swap_read"].elements == events["swap_write"].elements == 2 * 2 * WEIGHTS  # two moments, twice
    assert events["swap_read"].seconds > 0
    table = engine.profiler.log_events()
    assert table in capsys.readouterr().err
    assert table.splitlines()[-1].split()[:3] == ["swap_write", str(events["swap_write"].count), "1,892"]
    engine.profiler.reset_events()
    assert not any(event.count or event.elements or event.seconds for event in engine.profiler.events.values())


def test_while_off_it_reads_no_clock_and_writes_no_trace(tmp_path, monkeypatch):
    monkeypatch.delattr(events, "perf_counter")
    strategy = swapped(tmp_path) | {"profiler": {"trace_path": str(tmp_path / "trace.json")}}
    engine = assert_matches(MLP_TASK, strategy, sizes=(4,))
    assert engine.profiler.events == {} and "profiler.enable" in engine.profiler.log_events()
    assert not (tmp_path / "trace.json").exists()


def test_the_trace_is_whole_after_every_batch(tmp_path):
    path = tmp_path / "new" / "trace.json"
    engine = assert_matches(MLP_TASK, {"profiler": {"enable": True, "trace_path": str(path)}}, sizes=(4,))
    for updates in (1, 2):
        events = json.loads(path.read_text())["traceEvents"]
        assert [event["args"]["updates"] for event in events if event["name"] == "train"] == list(range(updates))
        engine.step(*BATCH)


def test_a_trace_that_cannot_be_written_is_refused_before_training(tmp_path):
    with pytest.raises(auto.StrategyError, match=r"profiler.trace_path: cannot write .*Is a directory"):
        assert_matches(MLP_TASK, sharded(3) | {"profiler": {"enable": True, "trace_path": str(tmp_path)}})


def test_with_nothing_to_count_it_says_so():
    model = MLP_TASK.build()
    engine = auto.Engine(model, MLP_TASK.loss, adamw(model), strategy={"profiler": {"enable": True}})
    assert "profiler.enable has no effect" in engine.dry_run(*BATCH)
