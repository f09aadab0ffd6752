"""The planner and tuning in running jobs."""

import numpy as np
import paddle
from cases import case, run_cases
from paddle import nn
from parity import GPT_TASK, MLP_TASK, Task, adamw, assert_matches, assert_same_weights, clipped_sgd, features
from planning import cluster
from runs import engine_for, peak_of_update

from autostrategy import auto
from autostrategy.comm import world
from autostrategy.graph import Primitive

FULL = {"auto_mode": "full", "planner": {"cluster": cluster(op_latency=1e-5)}}
TUNED = {"tuning": {"enable": True}, "planner": {"cluster": cluster(op_latency=1e-5)}}
TALL = Task(
    lambda: nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(64, 64), nn.Tanh()))),
    features(32, 64),
    lambda x, _: x.mean(),
)


@case(2, free=(GPT_TASK, FULL), tuned_without_dp=(MLP_TASK, FULL | TUNED | {"mesh": {"dp": 1}}))
def the_choice_trains_as_one_device(task, strategy):
    chosen = assert_matches(task, strategy, clipped_sgd, sizes=(8, 5)).strategy
    assert chosen.fused_passes.enable and chosen.auto_mode == "semi" and not chosen.tuning.enable


@case(2)
def the_measured_peak_keeps_to_the_limit():
    limit = int(0.6 * peak_of_update(TALL, FULL, 64))
    limit = world().group((0, 1)).exchange(limit, "the limit")[0]
    assert peak_of_update(TALL, FULL | {"planner": {"cluster": cluster(op_latency=1e-5), "memory": limit}}, 64) <= limit


@case(2)
def weights_that_were_placed_for_an_evaluation_move_to_the_chosen_mesh():
    samples = list(zip(*MLP_TASK.batches([16])[0]))
    weights = []
    for strategy in ({}, FULL | {"mesh": {"dp": 1}}):
        engine = engine_for(MLP_TASK, strategy)
        engine.evaluate(samples, batch_size=8, verbose=0)
        engine.fit(samples, batch_size=8, verbose=0)
        weights.append(engine.state_dict())
    assert_same_weights(*weights)


class Breaks(auto.Pass):
    """On rank 1 alone, in the middle of an update, where the stage is one of these."""

    phase = "schedule"

    def apply(self, graph, context):
        def run(moment, op):
            if world().rank == 1:
                raise MemoryError("out of memory")

        if graph.storage.shard_params not in self.configs:
            return graph
        rewriter = context.rewriter(graph)
        rewriter.ops += graph.ops
        rewriter.emit(Primitive("breaks", run, effect=True))
        return rewriter.finish()


@case(2)
def a_candidate_that_fails_on_one_rank_is_passed_over():
    world().group((0, 1)).barrier("the start")
    strategy = TUNED | {"sharding": {"tuning_range": [2, 3]}, "timeout": 16}
    engine = assert_matches(MLP_TASK, strategy, adamw, sizes=(8,), passes=[Breaks(True)])
    assert engine.strategy.sharding.stage == 2
    assert any("failed: rank 1: MemoryError: out of memory" in note for note in engine._session._told)


@case(2)
def a_static_program_is_planned_at_the_size_that_it_declares():
    paddle.enable_static()
    try:
        with paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
            x = paddle.static.data("x", [4, 7])
            loss = paddle.static.nn.fc(paddle.static.nn.fc(x, 6).reshape([4, 6]), 1).square().mean()
            trainer = auto.parallelize(loss, paddle.optimizer.SGD(0.001), FULL | TUNED)
            first, second = (trainer.run({"x": np.ones((16, 7), "float32")}, [loss])[0] for _ in range(2))
    finally:
        paddle.disable_static()
    assert second < first and trainer.strategy.auto_mode == "semi"


if __name__ == "__main__":
    run_cases()
