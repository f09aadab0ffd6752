"""Every pair of features against one device."""

from itertools import combinations

import paddle
import pytest
from cases import as_tests
from parity import MLP_TASK, adamw, assert_same_weights, eager_step, merged, weights_of
from workers.matrix import FEATURES, ROWS, TASKS, matches_one_device

from autostrategy import auto

test_on_ranks = as_tests("matrix")

STAGES = {"sharding1", "sharding2", "sharding3"}
ROUNDING = {"amp", "compression"}


def pairs(features):
    return set(map(frozenset, combinations(features, 2)))


def test_the_rows_cover_every_possible_pair():
    rows = [set(text.split()) for _, _, text in ROWS]
    # Rounding could hide a small fault, so the rows of these count only for their own pairs.
    covered = {pair for row in rows for pair in pairs(row) if pair & ROUNDING == row & ROUNDING}
    assert covered == pairs(FEATURES) - pairs(STAGES) - pairs(ROUNDING)
    assert {model for model, _, _ in ROWS} == set(TASKS)


@pytest.mark.parametrize("row", [set(text.split()) for _, _, text in ROWS], ids=lambda row: "-".join(sorted(row)))
def test_a_row_has_what_its_features_need_to_take_effect(row):
    needs = {"sp": {"mp"}, "ep": {"dp"}, "offload": STAGES, "dp_optimization": {"dp"}}
    needs |= {stage: {"dp", "cp"} for stage in STAGES}
    assert all(row & needs[feature] for feature in row & needs.keys())


@pytest.mark.parametrize("model", TASKS)
def test_the_features_of_one_rank_together_match_plain_paddle(model):
    matches_one_device(model, adamw, ["merge", "recompute", "fusion", "sharding3", "offload"])


@pytest.mark.parametrize("k_steps", [1, 4])
def test_a_warm_up_counts_updates_and_the_short_last_batch_is_one(k_steps):
    def warming(model):
        schedule = paddle.optimizer.lr.LinearWarmup(0.2, 4, 0.02, 0.2)
        return schedule, paddle.optimizer.SGD(schedule, parameters=model.parameters())

    model, plain = MLP_TASK.build(), MLP_TASK.build()
    ((inputs, labels),) = MLP_TASK.batches([19])
    engine = auto.Engine(model, MLP_TASK.loss, warming(model)[1], strategy=merged(k_steps))
    engine.fit(list(zip(inputs, labels)), batch_size=8, verbose=0)
    schedule, optimizer = warming(plain)
    for start in (0, 8, 16):
        eager_step(plain, MLP_TASK.loss, optimizer, inputs[start : start + 8], labels[start : start + 8])
        schedule.step()
    assert_same_weights(engine.state_dict(), weights_of(plain))
