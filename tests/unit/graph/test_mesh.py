"""Axes by name."""

import extra_axis
import pytest
from parity import MLP_TASK, sgd

from autostrategy import auto
from autostrategy.graph import Mesh


def test_ranks_count_along_mp_first_then_a_new_axis_then_pp_then_dp():
    mesh = Mesh(mp=2, xp=3, dp=5, pp=4)
    assert [mesh.line(0, axis).step for axis in ("mp", "xp", "pp", "dp")] == [1, 2, 6, 24]
    assert [mesh.rank({axis: mesh.index(rank, axis) for axis in mesh.shape}) for rank in range(120)] == [*range(120)]


def test_experts_are_spread_over_neighbours_along_dp_and_copied_over_the_rest_and_cp():
    mesh = Mesh(dp=4, cp=2, mp=2, ep=2)
    lines = {axis: list(mesh.line(1, axis)) for axis in ("cp", "ep", "edp", "dp_cp")}
    assert lines == {"cp": [1, 3], "ep": [1, 5], "edp": [1, 3, 9, 11], "dp_cp": [*range(1, 16, 2)]}
    assert mesh.size == 16 and [mesh.index(rank, "edp") for rank in lines["edp"]] == [0, 1, 2, 3]


def test_a_dry_run_shows_and_prices_a_new_axis():
    model, (batch,) = MLP_TASK.build(), MLP_TASK.batches([8])
    with extra_axis.installed():
        engine = auto.Engine(
            model, MLP_TASK.loss, sgd(model), strategy={"mesh": {"xp": 2}, "planner": {"cluster": "a100"}}
        )
        text, cost = engine.dry_run(*batch, world_size=2, rank=1), engine.cost(*batch, world_size=2)
        with pytest.raises(auto.StrategyError, match="dp=1 x mp=1 x pp=1 x xp=2 needs a multiple of 2 ranks"):
            engine.dry_run(*batch, world_size=3)
    assert "# rank 1 of 2 (dp=0, mp=0, pp=0, xp=1)" in text and "f32[4@xp, 12]" in text and "f32[] partial@xp" in text
    others = sum(-(-param.size // 128) * 128 for param in model.parameters()[1:])  # aligned, as on any GPU
    # An all-reduce of the other weights' gradients, and a gather and a reduce-scatter of half the first.
    assert cost.ranks[0]["sent_bytes"] == 4 * (others + 7 * 12)
    assert cost.ranks[0]["communication_seconds"] > 0
