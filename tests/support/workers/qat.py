"""Quantization-aware training on real ranks."""

import tempfile

import numpy as np
import paddle
from cases import case, run_cases
from parity import ATOL, MLP_TASK, RTOL, Task, clipped_sgd, merged, sgd, sharded, tokens
from quantized import assert_matches_reference, inferred

from autostrategy.comm import world
from autostrategy.models.llama import Llama

PIPELINE = {"pipeline": {"enable": True, "pp_degree": 2, "accumulate_steps": 2}}
RECOMPUTE = {"recompute": {"enable": True}}


@case(
    2,
    dp=(merged(2), sgd, True),
    stage3=({**sharded(3), **RECOMPUTE}, clipped_sgd, False),
    pipeline=(PIPELINE, clipped_sgd, True),
    mp=({"mesh": {"mp": 2}}, sgd, True),
    mp_per_tensor=({"mesh": {"mp": 2}}, clipped_sgd, False),
)
def scales_are_those_of_whole_weights_and_batches(layout, optimizer, per_channel):
    fields = {"weight_bits": 4, "activation_bits": 4, "channel_wise_abs_max": per_channel}
    engine, plain = assert_matches_reference(MLP_TASK, layout, optimizer, **fields)
    if "mesh" in layout:
        assert all(engine._session.placed.shards(f"{layer}.weight") for layer in (0, 2, 4, 6))
    with tempfile.TemporaryDirectory() as folder:
        engine.save(f"{folder}/m", training=False)
        if world().rank == 0:
            ((x, _),) = MLP_TASK.batches([3])
            np.testing.assert_allclose(inferred(f"{folder}/m", x), plain(paddle.to_tensor(x)), rtol=RTOL, atol=ATOL)


@case(2)
def a_split_sequence_has_the_range_of_the_whole():
    task = Task(lambda: Llama(32, 16, 4, 2, 1, 24), tokens())
    assert_matches_reference(task, {"mesh": {"mp": 2, "sp": True}}, weight_bits=4, activation_bits=4)


if __name__ == "__main__":
    run_cases()
