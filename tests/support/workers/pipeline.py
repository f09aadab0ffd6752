"""Pipelines on real ranks."""

import gc

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from cases import case, run_cases
from paddle import nn
from parity import (
    ATOL,
    CONV_TASK,
    RTOL,
    Task,
    adamw,
    assert_matches,
    assert_same_weights,
    clipped_sgd,
    eager_step,
    features,
    merged,
    sgd,
    sharded,
    weights_of,
)
from pipeline_models import (
    LOOPING_TASK,
    PENALISED_TASK,
    SHORT_GPT,
    SHORT_LLAMA,
    Annotated,
    Reporting,
    Selecting,
    Siamese,
    Skipping,
    Stack,
    Tied,
    frozen_but_last_block,
    normalized,
    piped,
    task,
)

from autostrategy import auto
from autostrategy.backend.tensors import peak_bytes
from autostrategy.comm import launched, world
from autostrategy.schedule import MODES

SMALL = {"grad_bucket_size_numel": 100}
OVERLAP = {"enable_overlap": True, **SMALL}


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=RTOL, atol=ATOL)


def predicted(engine, inputs, batch_size):
    batches = engine.predict([(row,) for row in inputs], 1, batch_size=batch_size, verbose=0)
    return np.concatenate([outputs[0] for outputs in batches])


@case(2, **{mode: (mode, False, sgd) for mode in MODES}, **{f"{m}-overlap": (m, True, clipped_sgd) for m in MODES})
def every_schedule_matches_one_device(mode, overlap, optimizer):
    assert_matches(task(Tied), piped(mode=mode, enable_send_recv_overlap=overlap), optimizer, sizes=(8, 6))


@case(
    2,
    tied_embedding=(SHORT_GPT, piped(), sgd),
    llama=(SHORT_LLAMA, piped(split_backward=True), adamw),
    convolutions=(CONV_TASK, piped(mode="ZBH1"), sgd),
    merged=(task(Stack), merged(2, **piped(steps=3)), sgd),
    micro_batch_size=(task(Stack), piped(steps=1, micro_batch_size=3), sgd),
    siamese=(task(Siamese), piped(), clipped_sgd),
    penalty=(PENALISED_TASK, piped(mode="ZBH1"), sgd),
    data_dependent_shapes=(task(Selecting), piped(mode="VPP"), sgd),
    frozen_stage=(
        Task(lambda: frozen_but_last_block(SHORT_GPT.make()), SHORT_GPT.batch),
        piped(mode="ZBH1", steps=1),
        adamw,
    ),
    annotated=(task(lambda: Annotated([[0], [1], [0], [1]])), piped(mode="VPP"), sgd),
    other_optimizer=(task(Skipping), piped(), lambda m: paddle.optimizer.Adagrad(0.1, 1e-2, m.parameters())),
)
def matches_one_device(model, strategy, optimizer):
    assert_matches(model, strategy, optimizer, sizes=(8, 8))


@case(2)
def a_static_script_matches_one_device():
    from static_scripts import assert_static_matches

    assert_static_matches(piped(steps=2), declared=-1, sizes=(8, 5, 1))
    assert_static_matches(piped(mode="ZBH1"), declared=2, sizes=(8, 8))


@case(2)
def a_new_sequence_length_keeps_the_state():
    lengths = iter([13, 2])
    changing = Task(SHORT_GPT.make, lambda rng, n: tuple(rng.integers(0, 32, (2, n, next(lengths)))))
    assert_matches(changing, piped(steps=2), adamw, sizes=(4, 4))


@case(2, whole=(piped(),), zero_bubble=(piped(mode="ZBH1"),))
def later_graphs_may_read_a_weight_on_another_stage(strategy):
    engine = assert_matches(LOOPING_TASK, strategy, sizes=(8, 4, 8))
    plain = LOOPING_TASK.build()
    plain.set_state_dict(engine.state_dict())
    plain.eval()
    ((inputs, _),) = LOOPING_TASK.batches([8])
    close(predicted(engine, inputs, 8), plain(paddle.to_tensor(inputs)).numpy())


@case(2, one_chunk="1F1B", interleaved="VPP")
def predict_fit_and_evaluate_give_the_one_device_results(mode):
    model, plain = task(Skipping).build(), task(Skipping).build()
    ((inputs, labels),) = task(Skipping).batches([7])
    data, loss, strategy = list(zip(inputs, labels)), F.cross_entropy, piped(steps=2, mode=mode)
    engine = auto.Engine(model, loss, sgd(model), paddle.metric.Accuracy(), strategy=strategy)
    close(predicted(engine, inputs, 4), plain(paddle.to_tensor(inputs)).numpy())
    history = engine.fit(data, batch_size=4, verbose=0).history
    losses = [eager_step(plain, loss, sgd(plain), inputs[rows], labels[rows]) for rows in (slice(4), slice(4, 7))]
    close(history["loss"][-1], losses[-1])
    logits, logs = plain(paddle.to_tensor(inputs)), engine.evaluate(data, batch_size=3, verbose=0)
    close(logs["loss"], loss(logits, paddle.to_tensor(labels)).item())
    close(logs["acc"], (logits.numpy().argmax(1) == labels).mean())
    close(predicted(engine, inputs, 3), logits.numpy())


@case(2)
def outputs_come_from_any_stage():
    model, plain = task(Reporting).build(), task(Reporting).build()
    ((inputs, _),) = task(Reporting).batches([5])
    engine = auto.Engine(model, strategy=piped())
    (outputs,) = engine.predict([(row,) for row in inputs], 1, batch_size=5, verbose=0)
    for found, expected in zip(outputs, plain(paddle.to_tensor(inputs)), strict=True):
        close(found, expected.numpy())


@case(2)
def the_global_norm_counts_stages_that_differ_a_hundredfold():
    class Lopsided(Stack):
        def forward(self, x):
            return self.layers[3](self.layers[2](self.layers[1](self.layers[0](x)) * 1e-3))

    lopsided = task(Lopsided)
    plain, ((inputs, labels),) = lopsided.build(), lopsided.batches([8])
    lopsided.loss(plain(paddle.to_tensor(inputs)), paddle.to_tensor(labels)).backward()
    norms = [np.linalg.norm(param.grad.numpy()) for param in plain.parameters()]
    assert np.linalg.norm(norms[4:]) > 100 * np.linalg.norm(norms[:4])
    engine = assert_matches(lopsided, piped(), clipped_sgd, sizes=(8,))
    close(engine.grad_norm, np.linalg.norm(norms))


@case(2)
def dropout_gives_the_update_of_its_masks():
    class Dropping(Stack):
        """One mask is drawn for all layers, so each stage must draw the same."""

        def forward(self, x, masks=None):
            shared = F.dropout(paddle.ones_like(x), 0.3) if masks is None else masks["shared"]
            auto.fetch(shared, "shared")
            for index, layer in enumerate(self.layers):
                x = F.dropout(layer(x), 0.3) if masks is None else layer(x) * masks[f"own{index}"]
                auto.fetch(x, f"own{index}")
                x = x * shared
            return x

    model, plain = task(Dropping).build(), task(Dropping).build()
    ((inputs, labels),) = task(Dropping).batches([8])
    engine = auto.Engine(model, F.cross_entropy, sgd(model), strategy=piped())
    (fetched,) = engine.fit(list(zip(inputs, labels)), batch_size=8, verbose=0).history["fetches"]
    assert len(np.unique(np.hstack(list(fetched.values())) != 0, axis=0)) == 8
    masks = {name: paddle.to_tensor((array != 0) / 0.7, "float32") for name, array in fetched.items()}
    eager_step(lambda x: plain(x, masks), F.cross_entropy, sgd(plain), inputs, labels)
    assert_same_weights(engine.state_dict(), weights_of(plain))


@case(2)
def batch_norm_sees_each_micro_batch_once():
    model, plain = task(normalized).build(), task(normalized).build()
    engine, optimizer = auto.Engine(model, F.cross_entropy, sgd(model), strategy=piped(steps=2)), sgd(plain)
    for inputs, labels in task(normalized).batches([32, 32]):
        engine.step(inputs, labels)
        for x, y in zip(np.split(inputs, 2), np.split(labels, 2)):
            (F.cross_entropy(plain(paddle.to_tensor(x)), paddle.to_tensor(y)) / 2).backward()
        optimizer.step()
        optimizer.clear_grad()
    assert_same_weights(engine.state_dict(), weights_of(plain))
    plain.eval()
    close(predicted(engine, inputs, 32), plain(paddle.to_tensor(inputs)).numpy())


def held_bytes():
    gc.collect()
    peak_bytes(reset=True)
    return peak_bytes()


def wide(width, layers):
    def make():
        return nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(width, width), nn.Tanh())))

    return Task(make, features(width))


@case(2)
def a_rank_holds_only_its_own_weights_and_sends_only_activations():
    before, model = held_bytes(), wide(256, 8).build()
    nbytes = held_bytes() - before
    engine = auto.Engine(model, F.cross_entropy, sgd(model), strategy=piped())
    ((inputs, labels),) = wide(256, 8).batches([64])
    engine.step(inputs, labels)
    assert 0.95 * nbytes < held_bytes() - before < 1.1 * nbytes  # half of the weights, and their gradients
    sent = world().sent_bytes
    engine.step(inputs, labels)
    assert inputs.nbytes <= world().sent_bytes - sent < 1.02 * inputs.nbytes


@case(4)
def one_forward_one_backward_keeps_at_most_p_micro_batches():
    rows, width = 2048, 16

    def peak(mode, steps):
        model = wide(width, 24).build()
        engine = auto.Engine(model, F.cross_entropy, sgd(model), strategy=piped(4, steps, mode))
        ((inputs, labels),) = wide(width, 24).batches([steps * rows])
        before = held_bytes()
        engine.step(inputs, labels)
        return peak_bytes() - before

    one, all_kept, bounded = peak("FThenB", 1), peak("FThenB", 9), peak("1F1B", 9)
    each = (all_kept - one) / 8
    assert each > 4 * rows * width * 4
    assert 1 + (bounded - one) / each == pytest.approx(4 - launched()[0], abs=0.3)


@case(4, plain=("1F1B", 2), interleaved=("VPP", 5), zero_bubble=("ZBH1", 3))
def masks_and_skip_connections_pass_through_the_stages_between(mode, steps):
    class Longer(Skipping):
        def __init__(self):
            super().__init__()
            self.layers.extend([nn.Linear(7, 7) for _ in range(4)])

    assert_matches(task(Longer), piped(4, steps, mode), clipped_sgd, sizes=(2 * steps,) * 2)


@case(
    4,
    buckets=(piped(steps=2, mode="ZBH1") | {"dp_optimization": {"enable": True, "fuse_grad_size_in_MB": 0.0004}}, sgd),
    stage1=(piped(steps=2, mode="VPP") | sharded(1, **OVERLAP), adamw),
    stage2=(merged(2, **piped(steps=2, mode="ZBH1"), **sharded(2, **OVERLAP)), sgd),
    stage3=(piped(steps=2) | sharded(3, **SMALL), sgd),
    stage3_zero_bubble=(piped(2, 3, "ZBVPP", enable_send_recv_overlap=True) | sharded(3, **OVERLAP), clipped_sgd),
)
def two_pipelines_match_one_device(strategy, optimizer):
    assert_matches(task(Tied), strategy, optimizer, sizes=(8, 5, 1))


@case(4)
def a_sharded_weight_is_sent_to_a_stage_that_lacks_it():
    assert_matches(LOOPING_TASK, piped(steps=2, mode="ZBH1") | sharded(3), sizes=(8, 3, 8))


@case(2)
def an_overflow_on_one_stage_makes_both_skip():
    class Steep(Stack):
        def forward(self, x):
            # The square root's slope at 0 is infinite, and only the first layer's gradient passes through it.
            x = self.layers[0](x)
            x = paddle.sqrt(x.abs() * 0)
            return self.layers[3](self.layers[2](self.layers[1](x)))

    model, ((inputs, labels),) = task(Steep).build(), task(Steep).batches([8])
    before = weights_of(model)
    amp = {"enable": True, "dtype": "float16", "init_loss_scaling": 64, "decr_every_n_nan_or_inf": 1, "decr_ratio": 0.5}
    engine = auto.Engine(model, F.cross_entropy, adamw(model), strategy=piped() | {"amp": amp})
    engine.step(inputs, labels)
    np.testing.assert_equal(engine.state_dict(), before)
    assert engine._session.source.counters.loss_scale == 32


EVERYTHING = {"recompute": {"enable": True}, "fused_passes": {"enable": True}} | sharded(3, enable_overlap=True)


@case(
    8,
    plain=(SHORT_GPT, piped(steps=2, mesh={"dp": 2, "mp": 2}), sgd),
    everything=(SHORT_LLAMA, piped(2, 2, "ZBH1", {"dp": 2, "mp": 2, "sp": True}) | EVERYTHING, clipped_sgd),
)
def the_full_mesh_matches_one_device(model, strategy, optimizer):
    graph = assert_matches(model, strategy, optimizer, sizes=(8, 8))._session.plan.graph
    assert {op.stage for op in graph.ops} == {0, 1}
    assert any(variable.value.sharding.shards for variable in graph.variables.values())


if __name__ == "__main__":
    run_cases()
