"""Tensor and sequence parallelism on real ranks."""

import re
from dataclasses import replace

import numpy as np
import paddle
import pytest
from cases import case, run_cases
from gpu_models import PLAIN_TASK, assert_trains_as_plain_ops_do
from paddle import nn
from parity import (
    ATOL,
    CONV_TASK,
    GPT,
    GPT_TASK,
    LLAMA_TASK,
    MLP_TASK,
    RTOL,
    Llama,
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
    tokens,
    weights_of,
)
from split_models import (
    ANNOTATED_TASK,
    ENCODER_TASK,
    LAYOUTS_TASK,
    MP,
    ODD_HEAD_TASK,
    OPTIMIZED,
    SORTING_TASK,
    SP,
    compiled,
    splits,
)
from split_rules import RULES_TASK
from split_transformers import DROPPING_LORA, PACKED, TASKS, unpacked

from autostrategy import auto
from autostrategy.comm import world

GPT2 = Task(lambda: GPT(32, 16, 4, 2, 16), tokens(), GPT_TASK.loss)
LLAMA2 = Task(lambda: Llama(32, 16, 4, 2, 2, 24), tokens(), LLAMA_TASK.loss)
MULTI_QUERY = Task(lambda: Llama(32, 16, 4, 1, 1, 24), tokens(), nn.CrossEntropyLoss(label_smoothing=0.1))
ODD_GPT = Task(lambda: GPT(33, 16, 4, 1, 16), tokens(vocab=33), GPT_TASK.loss)


def from_all_ranks(array):
    return [arrays[0] for arrays in world().group(tuple(range(world().size))).gather_arrays([array], "a test")]


@case(
    2,
    gpt=(GPT2, MP, sgd),
    gpt_optimized=(GPT2, MP | OPTIMIZED, clipped_sgd),
    gpt_sequence=(GPT2, SP, sgd),
    gpt_sequence_unfused=(GPT2, SP | {"sp_optimization": {"enable": False}}, clipped_sgd),
    llama=(LLAMA2, MP, clipped_sgd),
    llama_sequence_optimized=(LLAMA2, SP | OPTIMIZED, sgd),
    multi_query_with_soft_labels=(MULTI_QUERY, MP | OPTIMIZED, sgd),
    odd_tied_vocabulary=(ODD_GPT, SP | OPTIMIZED | {"fused_passes": {"enable": True}}, adamw),
    odd_table_with_gathered_logits=(ODD_GPT, MP | {"mp_optimization": {"replace_with_c_embedding": True}}, clipped_sgd),
    odd_head=(ODD_HEAD_TASK, MP | OPTIMIZED, clipped_sgd),
    odd_soft_labels=(replace(ODD_HEAD_TASK, loss=MULTI_QUERY.loss), MP | OPTIMIZED, clipped_sgd),
    fused_layouts=(LAYOUTS_TASK, MP, clipped_sgd),
    encoder=(ENCODER_TASK, SP, sgd),
    fused=(GPT2, SP | OPTIMIZED | {"fused_passes": {"enable": True}, "recompute": {"enable": True}}, clipped_sgd),
    mlp=(MLP_TASK, MP, sgd),
    convolutions=(CONV_TASK, MP, sgd),
    no_rule=(SORTING_TASK, MP, sgd),
    annotated=(ANNOTATED_TASK, MP, clipped_sgd),
)
def matches_one_device(task, strategy, optimizer):
    assert_matches(task, strategy, optimizer, sizes=(4, 4))


@case(2, **{name: (name, MP) for name in TASKS}, **{f"{name}_sp": (name, SP | OPTIMIZED) for name in TASKS})
def a_transformer_matches_one_device(name, strategy):
    assert_matches(TASKS[name], strategy, clipped_sgd, sizes=(4, 3))


@case(
    2,
    lora=("lora", {"fused_passes": {"enable": True}, "recompute": {"enable": True}} | merged(2)),
    one_key_head=("fused_one_key_head_lora", {"recompute": {"enable": True}} | merged(2)),
)
def shared_weights_work_with_other_passes(name, strategy):
    assert_matches(TASKS[name], MP | strategy, adamw, sizes=(4, 4))


@case(4, sharded=merged(2, **MP, **sharded(3)), pipeline={"mesh": {"mp": 2, "pp": 2}, "pipeline": {"enable": True}})
def shared_weights_work_on_other_axes(strategy):
    assert_matches(TASKS["fused_one_key_head_lora"], strategy, adamw, sizes=(8, 4))


@case(2, **{name: name for name in PACKED})
def packed_attention_matches_its_formula(name):
    task = PACKED[name]
    model, plain = task.build(), task.build()
    for block in plain.blocks:
        block.attention.attend = unpacked
    engine = auto.Engine(model, task.loss, sgd(model), strategy=MP)
    for batch in task.batches([4, 4]):
        expected = eager_step(plain, task.loss, sgd(plain), *batch)
        np.testing.assert_allclose(engine.step(*batch), expected, rtol=RTOL, atol=ATOL)
    assert_same_weights(engine.state_dict(), weights_of(plain))
    assert splits(engine._session.plan.graph)["blocks.0.attention.out.weight"].dim == 0


@case(2)
def an_adapter_with_dropout_gets_the_gradients_of_an_unsplit_run():
    """Only the columns' adapters drop inputs, which every rank holds whole and so must mask alike."""

    def trained(strategy, keep_whole=False):
        model = DROPPING_LORA.build()
        for weight in model.parameters() if keep_whole else ():
            auto.shard_tensor(weight, auto.ProcessMesh([0, 1], ["mp"]), [None] * weight.ndim)
        engine = auto.Engine(model, DROPPING_LORA.loss, sgd(model), strategy=strategy | {"seed": 1})
        for batch in DROPPING_LORA.batches([4, 4]):
            engine.step(*batch)
        return engine.state_dict(), engine._session.plan.graph

    found, graph = trained(MP)
    assert [graph.feeds[op.seed].axes for op in graph.ops if op.kind == "dropout"] == [()] * 4
    assert_same_weights(found, trained(MP, keep_whole=True)[0])


@case(2)
def a_shared_weight_may_be_read_whole_by_a_later_graph():
    class Scaled(nn.Layer):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)
            self.gain = self.create_parameter([1], default_initializer=nn.initializer.Constant(0.7))

        def forward(self, x):
            y = self.down(paddle.tanh(self.up(x) * self.gain))
            return y * self.gain if x.shape[0] == 3 else y

    engine = assert_matches(Task(Scaled, features(4, classes=4)), MP, clipped_sgd, sizes=(4, 3, 4, 3))
    assert "unshare" in {op.kind for op in engine._session.plan.graph.ops}


@case(2)
def every_rule_matches_one_device():
    graph = assert_matches(RULES_TASK, MP, sizes=(1,))._session.plan.graph
    trials = {op.scope[1].path for op in graph.ops if len(op.scope) > 1}
    gathers = (op for op in graph.ops if op.kind == "all_gather" and op.role == "forward" and len(op.scope) > 1)
    assert {op.scope[1].path for op in gathers} == {name for name in trials if "_whole_" in name}


@case(4, sharded=(merged(2, **SP, **OPTIMIZED, **sharded(3)), adamw), four_ways=({"mesh": {"mp": 4}}, clipped_sgd))
def gpt_matches_one_device(strategy, optimizer):
    assert_matches(GPT2, strategy, optimizer, sizes=(8, 3))


@case(4)
def a_vocabulary_is_padded_four_ways():
    engine = assert_matches(ODD_GPT, {"mesh": {"mp": 4}} | OPTIMIZED, clipped_sgd, sizes=(4,))
    assert engine._session.plan.graph.variables["tokens.weight"].value.shape == (9, 16)


@case(2, even=GPT2, odd=ODD_GPT, shared=TASKS["fused_one_key_head_lora"], packed=TASKS["packed_groups"])
def later_graphs_keep_the_splits(task):
    model, plain = task.build(), task.build()
    engine, rng = auto.Engine(model, GPT2.loss, sgd(model), strategy=SP | OPTIMIZED), np.random.default_rng(0)
    for samples, length in ((2, 8), (1, 7), (1, 1)):
        inputs, labels = tokens(length)(rng, samples)
        engine.step(inputs, labels)
        eager_step(plain, GPT2.loss, sgd(plain), inputs, labels)
    assert_same_weights(engine.state_dict(), weights_of(plain))
    inputs, labels = tokens(6)(rng, 3)
    logits, data = plain(paddle.to_tensor(inputs)), list(zip(inputs, labels))
    loss = GPT2.loss(logits, paddle.to_tensor(labels)).item()
    assert engine.evaluate(data, batch_size=3, verbose=0)["loss"] == pytest.approx(loss, rel=RTOL)
    np.testing.assert_allclose(engine.predict(data, batch_size=3, verbose=0)[0][0], logits.numpy(), RTOL, ATOL)


@case(2, plain=MP, optimized=SP | OPTIMIZED)
def traffic_is_as_predicted(strategy):
    model = GPT2.build()
    engine = auto.Engine(model, GPT2.loss, sgd(model), strategy=strategy)
    ((inputs, labels),) = GPT2.batches([4])
    engine.step(inputs, labels)
    before = world().sent_bytes
    engine.step(inputs, labels)
    assert world().sent_bytes - before == pytest.approx(compiled(GPT2, strategy).figures()[0].sent_bytes, rel=0.02)


@case(2)
def whole_weights_stay_identical_under_sp_with_dropout():
    model = GPT(32, 16, 4, 1, 16, dropout=0.3)
    engine = auto.Engine(model, GPT2.loss, sgd(model), strategy=SP)
    for inputs, labels in GPT2.batches([4, 4]):
        engine.step(inputs, labels)
    for weight in (model.norm.weight, model.blocks[0].norm2.bias, model.blocks[0].mlp.down.bias, model.tokens.weight):
        np.testing.assert_array_equal(*from_all_ranks(weight.numpy()))
    assert np.abs(model.blocks[0].norm2.bias.numpy()).min() > 0


@case(2, replicated=MP, sequence=SP)
def dropout_differs_between_slices_and_agrees_on_whole_tensors(strategy):
    class Dropping(nn.Layer):
        def __init__(self):
            super().__init__()
            self.up, self.down, self.drop = nn.Linear(4, 64), nn.Linear(64, 64), nn.Dropout(0.5)

        def forward(self, x):
            hidden = self.drop(self.up(x))
            result = self.drop(self.down(hidden))
            auto.fetch(hidden, "hidden")
            auto.fetch(result, "result")
            return result

    model = Dropping()
    engine = auto.Engine(model, nn.MSELoss(), sgd(model), strategy=strategy)
    data = [(np.ones((2, 4), "float32"), np.ones((2, 64), "float32"))]
    (fetches,) = engine.fit(data, batch_size=1, verbose=0).history["fetches"]
    hidden, result = fetches["hidden"][0] == 0, fetches["result"][0] == 0
    assert (hidden[:, :32] != hidden[:, 32:]).any() and (result[0] != result[1]).any()
    np.testing.assert_array_equal(*from_all_ranks(result))
    assert splits(engine._session.plan.graph)["up.weight"].dim == 1


@case(2)
def a_split_embedding_honours_padding_and_refuses_stray_ids():
    task = Task(lambda: nn.Sequential(nn.Embedding(8, 4, padding_idx=5), nn.Linear(4, 8)), tokens(vocab=8))
    engine = assert_matches(task, MP | OPTIMIZED, sizes=(4, 4))
    assert splits(engine._session.plan.graph)["0.weight"].dim == 0
    ((inputs, labels),) = task.batches([4])
    with pytest.raises(auto.ModelError, match="id 8 is outside the vocabulary of 8"):
        engine.step(np.full_like(inputs, 8), labels)


@case(2)
def a_large_vocabulary_keeps_its_unlikely_classes_in_the_loss():
    """Each of them is below the rounding of a running total that starts with the likeliest."""
    logits = np.array([0] + [-17] * 50256, "float32")
    head = nn.Linear(2, len(logits), bias_attr=nn.initializer.Assign(logits))
    engine = auto.Engine(head, nn.CrossEntropyLoss(), sgd(head), strategy=MP | OPTIMIZED)
    found = engine.step(np.zeros((1, 2), "float32"), np.array([1]))
    assert found == pytest.approx(17 + np.log1p(50256 * np.exp(-17)), rel=2e-6)


@case(2, gpt=GPT2, shared=TASKS["fused_one_key_head_lora"])
def low_precision_follows_the_unsplit_run(task):
    def losses(strategy):
        model = task.build()
        amp = {"enable": True, "dtype": "float16", "level": "o2", "init_loss_scaling": 128}
        engine = auto.Engine(model, GPT2.loss, sgd(model), strategy=strategy | {"amp": amp})
        found = [engine.step(*batch) for batch in GPT2.batches([4]) * 3]
        return found, splits(engine._session.plan.graph)

    (found, split), (expected, _) = losses(SP | OPTIMIZED), losses({})
    assert any(name.endswith("qkv.weight") for name in split) and expected[0] - expected[-1] > 0.05
    np.testing.assert_allclose(found, expected, rtol=2**-10)  # one step of float16


@case(2)
def a_static_script_matches_one_device():
    from static_scripts import assert_static_matches

    assert_static_matches(SP, declared=-1, sizes=(8, 5))


@case(2, flashmask=("flashmask_attention", SP), unpadded=("flash_attn_unpadded", MP))
def gpu_ops_are_split_by_head(attention, strategy):
    text = assert_trains_as_plain_ops_do(attention, strategy).dry_run(*PLAIN_TASK.batches([4])[0])
    assert re.search(r"= softmax\(.*2@mp", text)


if __name__ == "__main__":
    run_cases()
