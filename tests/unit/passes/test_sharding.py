import paddle
import pytest
from parity import MLP_TASK, adamw, sharded

from autostrategy import auto


def program(strategy, world_size=2, optimizer=adamw):
    model = MLP_TASK.build()
    engine = auto.Engine(model, MLP_TASK.loss, optimizer(model), strategy=strategy)
    return engine.dry_run(*MLP_TASK.batches([12])[0], world_size=world_size)


def test_a_degree_that_does_not_divide_the_ranks_is_refused_with_those_that_do():
    with pytest.raises(auto.StrategyError, match=r"sharding.degree: 4 does not divide .* 1, 2, 3, 6"):
        program(sharded(1, degree=4), world_size=6)


def test_an_optimizer_that_makes_its_own_update_steps_before_the_weights_are_shared():
    text = program(sharded(1), optimizer=lambda model: paddle.optimizer.RMSProp(0.1, parameters=model.parameters()))
    assert text.index("reduce_scatter_grads(") < text.index("optimizer_step(optimizer=RMSProp") < text.index("gather")


@pytest.mark.parametrize(
    ("fields", "buckets"),
    [({}, 1), ({"param_bucket_size_numel": 260}, 2), ({"comm_buffer_size_MB": 260 * 4 / 2**20}, 2)],
)
def test_the_bucket_size_decides_the_number_of_collectives(fields, buckets):
    assert program(sharded(2, **fields)).count("reduce_scatter_grads(") == buckets


def test_with_overlap_all_gathers_but_the_first_of_each_direction_are_prefetched():
    plain, early = (program(sharded(3, grad_bucket_size_numel=160, enable_overlap=on)) for on in (False, True))
    assert early.count("= all_gather(") == 2
    assert early.count("= start_all_gather(") == plain.count("= all_gather(") - 2 > 0
