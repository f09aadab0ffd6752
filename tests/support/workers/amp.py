"""Mixed precision with other features, on real ranks."""

import numpy as np
import paddle
from cases import case, run_cases
from paddle import nn
from parity import GPT_TASK, Task, adamw, clipped_sgd, eager_step, features, merged, sgd, sharded, weights_of
from rounding import amp, assert_same_update, train_with_casts
from runs import engine_for, trained

from autostrategy.comm import world
from autostrategy.models.gpt import GPT

PIPELINE = {"pipeline": {"enable": True, "pp_degree": 2, "accumulate_steps": 2, "schedule_mode": "ZBH1"}}
RECOMPUTE = {"recompute": {"enable": True}}
OVERLAP = {"enable_overlap": True, "grad_bucket_size_numel": 1500}


def relu_mlp(width=12):
    layers = [nn.Linear(7, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 5)]
    return nn.Sequential(*layers)


RELU_TASK = Task(relu_mlp, features(7), nn.CrossEntropyLoss(ignore_index=0))


@case(
    2,
    dp=({}, "float16", "o2"),
    stage1=(sharded(1), "bfloat16", "o1"),
    stage2=(merged(2, **sharded(2)), "float16", "o2"),
    stage3=(sharded(3), "bfloat16", "o2"),
    pipeline=(PIPELINE, "float16", "o2"),
)
def mlp_agrees_with_explicit_casts_on_one_device(layout, dtype, level):
    found = trained(RELU_TASK, {**layout, **amp(dtype, level, init_loss_scaling=512)}, sizes=(7,))
    assert_same_update(RELU_TASK, found, train_with_casts(RELU_TASK, dtype, (7,), 512), dtype)


@case(
    2,
    stage3=({**sharded(3, **OVERLAP), **RECOMPUTE}, "o1", clipped_sgd),
    pipeline=({**PIPELINE, **RECOMPUTE}, "o2", sgd),
    mp=({"mesh": {"mp": 2}}, "o2", clipped_sgd),
    sp=({"mesh": {"mp": 2, "sp": True}, **RECOMPUTE}, "o1", sgd),
)
def gpt_stays_within_float16_rounding_of_plain_paddle(layout, level, optimizer):
    task = Task(lambda: GPT(32, 16, 4, 2, 16), GPT_TASK.batch, GPT_TASK.loss)
    plain = task.build()
    ((inputs, labels),) = task.batches([6])
    eager_step(plain, task.loss, optimizer(plain), inputs, labels)
    found = trained(task, {**layout, **amp("float16", level, init_loss_scaling=1024)}, optimizer, sizes=(6,))
    assert_same_update(task, found, weights_of(plain), "float16")


@case(2, dp={}, stage3=sharded(3), pipeline=PIPELINE)
def an_overflow_on_one_rank_makes_all_skip_the_first_update(layout):
    strategy = {**layout, **amp("float16", "o2", init_loss_scaling=512, decr_every_n_nan_or_inf=1, decr_ratio=0.5)}
    engine = engine_for(RELU_TASK, strategy, adamw)
    ((inputs, labels),) = RELU_TASK.batches([8])
    huge, wrong = inputs.copy(), labels.copy()
    huge[7, 0] = 6e4  # the last sample's logits stay finite, but its scaled gradients do not
    wrong[7] = 1 + RELU_TASK.build()(paddle.to_tensor(huge)).numpy()[7, 1:].argmin()
    engine.step(huge, wrong)
    np.testing.assert_equal(engine.state_dict(), weights_of(RELU_TASK.build()))
    assert engine._session.source.counters.loss_scale == 256
    engine.step(inputs, labels)
    strategy["amp"]["init_loss_scaling"] = 256
    np.testing.assert_equal(engine.state_dict(), trained(RELU_TASK, strategy, adamw, sizes=(8,)))


@case(2, dp={}, stage3=sharded(3), pipeline=PIPELINE)
def o2_halves_the_traffic(layout):
    task, sent = Task(lambda: relu_mlp(256), features(7)), []
    for precision in ({}, amp("bfloat16", "o2")):
        engine = engine_for(task, {**layout, **precision})
        for inputs, labels in task.batches([64, 64]):
            before = world().sent_bytes
            engine.step(inputs, labels)
        sent.append(world().sent_bytes - before)
    assert 0.49 < sent[1] / sent[0] < 0.51


if __name__ == "__main__":
    run_cases()
