"""Pipeline schedules, against the published formulas and a replay that shares no code with them."""

import random
import subprocess
import sys
from collections import defaultdict

import pytest

from autostrategy.errors import StrategyError
from autostrategy.schedule import MODES, Action, Schedule, draw, held, simulate

both_kinds_of_send = pytest.mark.parametrize("blocking", [True, False], ids=["blocking", "async"])
shapes = pytest.mark.parametrize(("p", "m"), [(2, 2), (3, 9), (4, 8), (8, 32), (16, 32)])


def make(mode, stages, **settings):
    return Schedule(mode, stages, 2 if "VPP" in mode else 1, **settings)


def run(schedule, m, blocking=True, costs=(1, 1, 1)):
    f, b, w = costs
    table = {"forward": f, "backward": b if schedule.splits else b + w, "weight": w}
    return simulate(schedule.actions(m), lambda action: table.get(action.kind, 0), blocking)


def idle(schedule, m, blocking=True, costs=(1, 1, 1)):
    """Idle time per rank, where `costs` are those of a whole stage."""
    return run(schedule, m, blocking, costs).length / schedule.virtual - m * sum(costs)


def peak(schedule, m):
    return max(map(held, schedule.actions(m)))


def replay(schedule, actions):
    """Run the lists with rendezvous sends. A rank can use only what it has computed or received."""
    todo = [list(reversed(row)) for row in actions]
    has = [set() for _ in actions]
    while any(todo):
        left = sum(map(len, todo))
        for rank, row in enumerate(todo):
            while row and not row[-1].kind.startswith("recv"):
                kind, chunk, micro, peer = row[-1]
                if kind.startswith("send"):
                    what = kind.removeprefix("send_")
                    target = chunk + (1 if what == "forward" else -1)
                    if todo[peer][-1] != (f"recv_{what}", target, micro, rank):
                        break
                    assert peer == schedule.owner(target) != rank
                    assert (what, chunk, micro) in has[rank]
                    has[peer].add((what, chunk, micro))
                    todo[peer].pop()
                else:
                    needs = {
                        "forward": [("forward", chunk - 1)],
                        "backward": [("forward", chunk), ("backward", chunk + 1)],
                        "weight": [("backward", chunk)],
                    }[kind]
                    assert all((k, c, micro) in has[rank] for k, c in needs if 0 <= c < schedule.chunks)
                    has[rank].add((kind, chunk, micro))
                row.pop()
        assert sum(map(len, todo)) < left, "deadlock"


def check(schedule, m, training=True):
    actions = schedule.actions(m, training)
    kinds = ["forward", "backward", "weight"][: 2 + schedule.splits if training else 1]
    expected = {(kind, chunk) for kind in kinds for chunk in range(schedule.chunks)}
    for chunk in range(schedule.chunks - 1):
        expected |= {("send_forward", chunk), ("recv_forward", chunk + 1)}
        if training:
            expected |= {("send_backward", chunk + 1), ("recv_backward", chunk)}
    micros = defaultdict(list)
    for rank, row in enumerate(actions):
        for kind, chunk, micro, _ in row:
            assert schedule.owner(chunk) == rank
            micros[kind, chunk].append(micro)
    assert micros == {key: list(range(m)) for key in expected}
    replay(schedule, actions)


@pytest.mark.parametrize("mode", MODES)
def test_random_schedules_run_everything_once_in_order_without_deadlock(mode):
    rng = random.Random(mode)
    sizes = [(16, 64), (16, 1), (2, 63)] + [(rng.randint(2, 16), rng.randint(1, 64)) for _ in range(8)]
    sizes += [(p, m) for p in range(2, 6) for m in range(1, 2 * p + 2)]
    for p, m in sizes:
        schedule = Schedule(
            mode,
            p,
            rng.randint(2, 4) if "VPP" in mode else 1,
            split_backward=rng.random() < 0.5,
            memory_limit_times=rng.choice([-1, rng.uniform(1 / p, 1), rng.uniform(1, 3)]),
            runtimes=rng.choice([(1, 1, 1), tuple(rng.uniform(0.2, 2) for _ in range(3))]),
        )
        check(schedule, m)
        check(schedule, m, training=False)


@pytest.mark.parametrize(
    ("mode", "order"),
    [
        ("FThenB", "F0 F1 F2 B0 B1 B2"),
        ("1F1B", "F0 B0 F1 B1 F2 B2"),
        ("Eager1F1B", "F0 B0 F1 B1 F2 B2"),
        ("ZBH1", "F0 B0 W0 F1 B1 W1 F2 B2 W2"),
    ],
)
def test_one_stage_is_gradient_merge(mode, order):
    (row,) = Schedule(mode).actions(3)
    assert " ".join(f"{action.kind[0].upper()}{action.micro}" for action in row) == order


@both_kinds_of_send
@pytest.mark.parametrize("mode", ["FThenB", "1F1B", "Eager1F1B"])
@pytest.mark.parametrize(("p", "m"), [(2, 1), (4, 8), (5, 13), (8, 3), (16, 32)])
def test_plain_modes_have_the_published_bubble_at_any_cost_ratio(mode, p, m, blocking):
    for costs in [(1, 0.5, 0.5), (1, 1, 1), (1, 1.4, 1.3)]:
        timeline = run(Schedule(mode, p), m, blocking, costs)
        assert [timeline.bubble(rank) for rank in range(p)] == pytest.approx([(p - 1) / (m + p - 1)] * p)


@both_kinds_of_send
@shapes
@pytest.mark.parametrize("v", [2, 3])
def test_vpp_divides_idle_time_by_the_chunks_per_rank(p, m, v, blocking):
    for costs in [(1, 0.5, 0.5), (1, 1, 1), (1, 1.4, 1.3)]:
        assert idle(Schedule("VPP", p, v), m, blocking, costs) == pytest.approx((p - 1) * sum(costs) / v)


@both_kinds_of_send
@shapes
def test_zero_bubble_modes_divide_idle_time_by_three(p, m, blocking):
    assert idle(make("ZBH1", p), m, blocking) == pytest.approx(idle(make("1F1B", p), m, blocking) / 3)
    assert idle(make("ZBVPP", p), m, blocking) == pytest.approx(idle(make("VPP", p), m, blocking) / 3)


@pytest.mark.parametrize("costs", [(61, 72, 71), (1, 1.2, 0.8), (1, 0.9, 0.6)])
@pytest.mark.parametrize(("p", "m"), [(4, 8), (4, 64), (8, 21)])
def test_zero_bubble_modes_still_win_with_unequal_runtimes(p, m, costs):
    for fast, slow in [("ZBH1", "1F1B"), ("ZBVPP", "VPP")]:
        assert idle(make(fast, p, runtimes=costs), m, costs=costs) < idle(make(slow, p), m, costs=costs)


@pytest.mark.parametrize("mode", MODES)
def test_asynchronous_sends_never_slow_a_schedule(mode):
    rng = random.Random(mode)
    actions = make(mode, 4).actions(10)
    costs = {action: rng.uniform(0, 2) for row in actions for action in row}
    assert simulate(actions, costs.get, blocking=False).length <= simulate(actions, costs.get).length


@pytest.mark.parametrize(("p", "m"), [(2, 7), (4, 8), (8, 3), (16, 32)])
def test_activations_held(p, m):
    assert list(map(held, Schedule("1F1B", p).actions(m))) == [min(p - rank, m) for rank in range(p)]
    assert peak(Schedule("ZBH1", p), m) <= min(p, m)
    assert peak(Schedule("FThenB", p), m) == m
    assert max(map(held, Schedule("1F1B", p).actions(m, training=False))) == 1


@pytest.mark.parametrize("mode", MODES)
def test_a_short_batch_holds_no_more_than_a_full_one(mode):
    schedule = make(mode, 4)
    assert max(peak(schedule, m) for m in range(1, 12)) <= peak(schedule, 12)


@pytest.mark.parametrize("runtimes", [(1, 1, 1), (1, 1.2, 0.8)])
@pytest.mark.parametrize("times", [0.25, 0.5, 1, 1.5, 2])
@pytest.mark.parametrize("mode", ["ZBH1", "ZBVPP"])
def test_the_memory_limit_caps_activations(mode, times, runtimes):
    schedule = make(mode, 4, memory_limit_times=times, runtimes=runtimes)
    assert peak(schedule, 14) <= times * 4 * schedule.virtual


def test_more_memory_buys_time_when_weight_gradients_are_short():
    costs = (1, 1.2, 0.5)
    tight, roomy = (make("ZBH1", 4, memory_limit_times=times, runtimes=costs) for times in (1, 2))
    assert idle(roomy, 16, costs=costs) < idle(tight, 16, costs=costs)


def crossed_sends():
    """A stretch of 1F1B in which both ranks send before they receive."""
    first = [("forward", 0), ("send_forward", 0), ("forward", 1), ("send_forward", 1), ("recv_backward", 0)]
    second = [("recv_forward", 0), ("forward", 0), ("backward", 0), ("send_backward", 0), ("recv_forward", 1)]
    return [
        [Action(kind, rank, micro, 1 - rank if "_" in kind else None) for kind, micro in row]
        for rank, row in enumerate([first, second])
    ]


def test_crossed_sends_deadlock_only_when_they_block():
    message = "rank 0 waits for rank 1 at send_forward.*rank 1 waits for rank 0 at send_backward"
    with pytest.raises(StrategyError, match=message):
        simulate(crossed_sends(), lambda action: 1)
    simulate(crossed_sends(), lambda action: 1, blocking=False)


@both_kinds_of_send
def test_receives_in_the_wrong_order_are_caught(blocking):
    first, _ = Schedule("FThenB", 2).actions(2, training=False)
    second = [Action("recv_forward", 1, 1, 0), Action("recv_forward", 1, 0, 0)]
    with pytest.raises(StrategyError, match=r"rank 1 waits for rank 0.*next message"):
        simulate([first, second], lambda action: 1, blocking)


@both_kinds_of_send
@pytest.mark.parametrize(
    "dropped", ["forward", "backward", "send_forward", "recv_forward", "send_backward", "recv_backward"]
)
def test_a_missing_dependency_is_caught(dropped, blocking):
    actions = [[a for a in row if a.kind != dropped] for row in Schedule("1F1B", 2).actions(1)]
    with pytest.raises(StrategyError, match="rank"):
        simulate(actions, lambda action: 1, blocking)


def test_a_transfer_occupies_its_sender_only_when_it_blocks():
    actions = Schedule("1F1B", 2).actions(2, training=False)
    assert simulate(actions, lambda action: 1).length == 5
    assert simulate(actions, lambda action: 1, blocking=False).length == 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mode": "VPP", "stages": 4}, "pipeline.vpp_degree to 2 or more"),
        ({"mode": "ZBVPP", "stages": 4}, "pipeline.schedule_mode to ZBH1"),
        ({"mode": "VPP", "virtual": 2}, "mesh.pp to 2 or more"),
        ({"stages": 4, "virtual": 2}, "4 x pipeline.vpp_degree 2 = 8 chunks.*schedule_mode to VPP"),
        ({"mode": "GPipe"}, "choose from FThenB"),
        ({"stages": 0}, "1 or more"),
        ({"mode": "ZBH1", "stages": 4, "memory_limit_times": 0.2}, "1/4 or more"),
        ({"mode": "ZBH1", "runtimes": (0, 0, 0)}, "runtimes"),
    ],
)
def test_impossible_schedules_are_refused_with_a_way_out(settings, message):
    with pytest.raises(StrategyError, match=message):
        Schedule(**settings)


def test_a_batch_needs_a_micro_batch():
    with pytest.raises(StrategyError, match="at least 1 micro-batch"):
        Schedule().actions(0)


def test_equal_schedules_share_their_actions():
    assert Schedule("ZBH1", 2, runtimes=[1, 2, 1]).actions(4) is make("ZBH1", 2, runtimes=(1, 2, 1)).actions(4)


def test_a_small_chart_names_every_action():
    assert draw(run(Schedule("1F1B", 2), 2), width=40).splitlines()[:3] == [
        "rank 0 |F0F1....B0--..B1--|  33.3% idle",
        "rank 1 |..F0B0--F1B1--....|  33.3% idle",
        "F forward   B backward   . idle",
    ]


@pytest.mark.parametrize("m", [1, 4, 512])
def test_a_chart_fits_its_width_and_explains_its_symbols(m):
    lines = draw(run(Schedule("1F1B", 16), m)).splitlines()
    bars = [line.split("|")[1] for line in lines[:16]]
    assert max(map(len, lines)) <= 100
    assert len(set(map(len, bars))) == 1
    assert bars[0][0] != "." and bars[-1][-1] == "."
    assert set("".join(bars).upper()) <= set(" ".join(lines[16:]).split())


def test_schedules_need_no_paddle():
    code = "import sys, autostrategy.schedule; sys.exit('paddle' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
