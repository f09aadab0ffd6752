import copy

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.amp import amp_lists
from parity import (
    CONV_TASK,
    GPT_TASK,
    LLAMA_TASK,
    Task,
    adamw,
    assert_same_weights,
    features,
    merged,
    tokens,
    weights_of,
)
from rounding import amp, assert_same_update, rounded, rounded_mlp, train_with_casts
from runs import dry, engine_for, peak_of_update, trained
from static_scripts import feeds, momentum, network, plain_run, static_mode

from autostrategy import auto
from autostrategy.backend.lower.op_names import current_name
from autostrategy.backend.state.released import is_released
from autostrategy.engine import dry_run_text
from autostrategy.models.gpt import GPT

RELU_TASK = Task(lambda: nn.Sequential(nn.Linear(7, 12), nn.ReLU(), nn.Linear(12, 5)), features(7))
SMALL_GPT = Task(lambda: GPT(32, 16, 4, 2, 16, dropout=0.1), tokens(), GPT_TASK.loss)


def gpu_graph(task, strategy, world_size=1):
    return dry(task, strategy, world_size, "gpu").plan(0).graph


def types(graph, kind, layer=""):
    found = (op for op in graph.ops if op.kind == kind and op.role == "forward" and op.layer.startswith(layer))
    return {op.result.dtype for op in found}


@pytest.mark.parametrize("level", ["o1", "o2", "o3"])
@pytest.mark.parametrize(("dtype", "scale"), [("float16", 32768.0), ("bfloat16", 1.0)])
def test_weights_match_eager_paddle_with_explicit_casts(dtype, scale, level):
    expected = train_with_casts(RELU_TASK, dtype, (8, 8), scale, masters=level != "o3")
    assert_same_weights(trained(RELU_TASK, amp(dtype, level)), expected)
    assert np.abs(expected["0.weight"] - trained(RELU_TASK, {})["0.weight"]).max() > 5e-6


class Recurrent(nn.Layer):
    def __init__(self):
        super().__init__()
        self.lstm, self.norm, self.head = nn.LSTM(4, 6), nn.BatchNorm1D(6), nn.Linear(6, 5)

    def forward(self, x):
        hidden = self.norm(self.lstm(x)[0][:, -1] + x[:, 0, :1])
        return self.head(paddle.where(hidden > 0.25, hidden, hidden.clip(-1, 1) / 3))


@pytest.mark.parametrize(
    ("task", "level"),
    [(SMALL_GPT, "o1"), (LLAMA_TASK, "o2"), (CONV_TASK, "o2"), (Task(Recurrent, features(3, 4)), "o2")],
    ids=["gpt", "llama", "convolutions", "recurrent"],
)
def test_float16_stays_within_rounding_of_float32(task, level):
    found = trained(task, amp("float16", level, init_loss_scaling=1024), sizes=(8,))
    assert_same_update(task, found, trained(task, {}, sizes=(8,)), "float16")


class Recurrent(nn.Layer):
    def __init__(self, kind):
        super().__init__()
        self.stem, self.cells, self.head = nn.Linear(4, 6), kind(6, 6, num_layers=2), nn.Linear(6, 5)

    def forward(self, x):
        return self.head(self.cells(self.stem(x))[0][:, -1])


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.SimpleRNN])
def test_a_recurrent_layers_scratch_space_is_not_cast(kind):
    task = Task(lambda: Recurrent(kind), features(3, 4))
    found = trained(task, amp("float16", "o2", init_loss_scaling=1024), sizes=(8,))
    assert_same_update(task, found, trained(task, {}, sizes=(8,)), "float16")


def test_merge_and_recompute_agree_with_amp_alone():
    strategy = amp("bfloat16", "o2", use_master_grad=True)
    alone = trained(GPT_TASK, strategy, sizes=(5,))
    np.testing.assert_equal(trained(GPT_TASK, {**strategy, "recompute": {"enable": True}}, sizes=(5,)), alone)
    assert_same_update(GPT_TASK, trained(GPT_TASK, merged(2, **strategy), sizes=(5,)), alone, "bfloat16")


@pytest.mark.parametrize(("master_grad", "total"), [(True, 1.5), (False, 1.0)])
def test_master_gradients_keep_small_contributions(master_grad, total, capsys):
    model = nn.Linear(1, 1, nn.initializer.Constant(0), bias_attr=False)
    strategy = merged(257, **amp("bfloat16", "o2", use_master_grad=master_grad))
    engine = auto.Engine(model, paddle.sum, paddle.optimizer.SGD(1.0, parameters=model.parameters()), strategy=strategy)
    engine.step(np.array([[1.0]] + [[2.0**-9]] * 256, "float32"), None)
    assert engine.state_dict()["weight"] == -total
    assert capsys.readouterr().err.count("set amp.use_master_grad: true") == (not master_grad)


@pytest.mark.parametrize(
    ("dtype", "level", "steps", "is_noted"),
    [
        ("bfloat16", "o3", 16, True),
        ("bfloat16", "o2", 8, False),
        ("bfloat16", "o1", 16, False),
        ("float16", "o2", 16, False),
    ],
)
def test_only_long_sums_in_low_precision_get_a_note(dtype, level, steps, is_noted):
    engine = engine_for(RELU_TASK, merged(steps, **amp(dtype, level)))
    assert ("many micro-batches" in engine.dry_run(*RELU_TASK.batches([16])[0])) == is_noted


RATES = np.array([0.93, 0.093, 0.0093, 0.00093], "float32")


class Rotary(nn.Layer):
    """Tables of cosines, from positions and frequencies in the forms that libraries keep them in."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("rates", paddle.to_tensor(RATES))
        self.register_buffer("places", paddle.arange(600, dtype="float32"))
        self.frozen = self.create_parameter([4], default_initializer=nn.initializer.Assign(RATES))
        self.frozen.stop_gradient = True

    def forward(self, x, ids):
        hidden = self.linear(x)
        counted = paddle.ones_like(hidden[0, :, 0]).cumsum(0) - 1
        angles = [
            paddle.outer(paddle.arange(600, dtype="float32"), self.rates),
            paddle.einsum("i,j->ij", self.places, self.rates),
            ids.astype(hidden.dtype)[0, :, None] @ self.rates[None],
            counted[:, None] @ self.rates[None],
            self.places[:, None] @ self.frozen[None],
        ]
        return hidden, *(paddle.cos(angle)[None] for angle in angles)


class PartlyCast(nn.Layer):
    def __init__(self):
        super().__init__()
        self.layers = nn.LayerList([nn.Linear(4, 4) for _ in range(5)])

    @paddle.amp.auto_cast(enable=False)
    def decorated(self, x):
        return self.layers[0](x)

    def forward(self, x):
        first = self.decorated(x)
        with paddle.amp.auto_cast(enable=False):
            before = self.layers[1](x)
            with paddle.amp.auto_cast(dtype="bfloat16"):
                nested = self.layers[2](x)
            after = self.layers[3](x)
        return first, before, nested, after, self.layers[4](x)


def exact_outputs(model, strategy, *inputs):
    """Which outputs equal eager Paddle's in float32, once an update has placed the weights."""
    expected = [output.numpy() for output in model(*map(paddle.to_tensor, inputs))]
    optimizer = paddle.optimizer.SGD(0.0, parameters=model.parameters())
    engine = auto.Engine(model, lambda *outputs: sum(out.mean() for out in outputs), optimizer, strategy=strategy)
    engine.step(list(inputs))
    (found,) = engine.predict([tuple(array[0] for array in inputs)], len(inputs), verbose=0)
    return [np.allclose(*pair, rtol=0, atol=1e-6) for pair in zip(found, expected, strict=True)]


@pytest.mark.parametrize("strategy", [amp("bfloat16"), amp("float16", "o2"), amp("bfloat16", "o3", use_promote=False)])
def test_values_from_positions_and_constants_stay_float32(strategy):
    x = np.random.default_rng(0).normal(size=(1, 600, 4)).astype("float32")
    assert exact_outputs(Rotary(), strategy, x, np.arange(600)[None]) == [False, *[True] * 5]


@pytest.mark.filterwarnings("ignore:amp_guard can only")
@pytest.mark.parametrize("level", [None, "o1", "o2", "o3"])
def test_the_models_own_auto_cast_turns_casts_off(level):
    x = np.random.default_rng(0).normal(size=(1, 8, 4)).astype("float32")
    found = exact_outputs(PartlyCast(), amp("bfloat16", level) if level else {}, x)
    assert found == [True, True, not level, True, not level]


def test_an_overflow_is_skipped_and_the_scale_adapts():
    fields = {"init_loss_scaling": 256, "decr_every_n_nan_or_inf": 2, "decr_ratio": 0.25, "incr_every_n_steps": 2}
    engine, clean = (engine_for(RELU_TASK, amp("float16", "o2", **fields), adamw) for _ in range(2))
    ((inputs, labels),) = RELU_TASK.batches([8])
    scales = []
    for factor in (1e6, 1e6, 1, 1, 1):
        engine.step(inputs * np.float32(factor), labels)
        scales.append(engine._session.source.counters.loss_scale)
        if factor > 1:
            np.testing.assert_equal(engine.state_dict(), weights_of(RELU_TASK.build()))
        else:
            clean.step(inputs, labels)
    assert scales == [256, 64, 64, 128, 128]
    assert_same_weights(engine.state_dict(), clean.state_dict())  # so the skipped updates left the moments alone


def test_the_loss_scale_rescues_gradients_below_the_range_of_float16():
    task = Task(RELU_TASK.make, RELU_TASK.batch, lambda out, label: RELU_TASK.loss(out, label) * 2.0**-24)

    def optimizer(model):
        return paddle.optimizer.SGD(0.1 * 2.0**24, parameters=model.parameters())

    def after(scale):
        strategy = amp("float16", init_loss_scaling=scale, use_dynamic_loss_scaling=False)
        return trained(task, strategy, optimizer)

    np.testing.assert_equal(after(1), weights_of(task.build()))
    assert_same_weights(after(2.0**24), train_with_casts(RELU_TASK, "float16", (8, 8)))


def with_frozen_start():
    model = RELU_TASK.make()
    model[0].weight.stop_gradient = True
    return model


FROZEN_TASK = Task(with_frozen_start, RELU_TASK.batch)


@pytest.mark.parametrize(("level", "stored"), [("o1", "float32"), ("o2", "bfloat16"), ("o3", "bfloat16")])
def test_a_frozen_weight_is_kept_in_low_precision(level, stored):
    engine, given = engine_for(FROZEN_TASK, amp("bfloat16", level), adamw), FROZEN_TASK.build()[0].weight
    engine.step(*FROZEN_TASK.batches([8])[0])
    assert engine._session.source.value("0.weight").dtype == getattr(paddle, stored)
    np.testing.assert_equal(engine.state_dict()["0.weight"], rounded(given, stored).numpy())


def test_a_model_with_frozen_weights_can_be_called_and_gives_their_memory_back():
    model, ((inputs, labels),) = FROZEN_TASK.build(), FROZEN_TASK.batches([8])
    engine, plain = (
        auto.Engine(model, FROZEN_TASK.loss, adamw(model), strategy=amp("bfloat16", "o2")),
        RELU_TASK.build(),
    )
    for _ in range(2):
        engine.step(inputs, labels)
        assert is_released(model[0].weight)
        plain.set_state_dict(engine.state_dict())
        np.testing.assert_equal(*(each(paddle.to_tensor(inputs)).numpy() for each in (model, plain)))
    engine.step(inputs, labels)
    del engine
    np.testing.assert_equal(model[0].weight.numpy(), plain[0].weight.numpy())


def test_a_model_with_frozen_weights_can_be_saved_copied_and_moved(tmp_path):
    model, (batch,), path = FROZEN_TASK.build(), FROZEN_TASK.batches([8]), str(tmp_path / "model")
    engine = auto.Engine(model, FROZEN_TASK.loss, adamw(model), strategy=amp("bfloat16", "o2"))
    for read in (
        lambda: paddle.save(model.state_dict(), path) or paddle.load(path)["0.weight"],
        lambda: copy.deepcopy(model)[0].weight,
        lambda: model.to("cpu")[0].weight,
        lambda: model[0].weight.T.T,
    ):
        engine.step(*batch)
        np.testing.assert_equal(read().numpy(), engine.state_dict()["0.weight"])


def test_small_writes_to_a_frozen_weight_add_up():
    model, (batch,) = FROZEN_TASK.build(), FROZEN_TASK.batches([8])
    engine = auto.Engine(model, FROZEN_TASK.loss, adamw(model), strategy=amp("bfloat16", "o2"))
    engine.step(*batch)
    expected = engine.state_dict()["0.weight"]
    for _ in range(20):
        model[0].weight.set_value(model[0].weight * 1.001)
        expected = expected * np.float32(1.001)
        engine.step(*batch)
    np.testing.assert_equal(engine.state_dict()["0.weight"], expected)
    used = engine._session.source.value("0.weight").astype("float32")
    np.testing.assert_equal(used.numpy(), rounded(paddle.to_tensor(expected), "bfloat16").numpy())


def test_a_weight_that_is_frozen_after_training_keeps_its_precision():
    model, (batch,) = RELU_TASK.build(), RELU_TASK.batches([8])
    engine = auto.Engine(model, RELU_TASK.loss, adamw(model), strategy=amp("bfloat16", "o2"))
    engine.step(*batch)
    before, model[0].weight.stop_gradient = engine.state_dict()["0.weight"], True
    engine.step(*batch)
    np.testing.assert_equal(engine.state_dict()["0.weight"], before)


def test_predictions_use_the_same_casts_before_and_after_training():
    engine = engine_for(RELU_TASK, amp("bfloat16", "o2"))
    ((inputs, labels),) = RELU_TASK.batches([8])
    for _ in range(2):
        model = RELU_TASK.build()
        model.set_state_dict(engine.state_dict())
        ((found,),) = engine.predict(list(zip(inputs, labels)), batch_size=8, verbose=0)
        assert found.dtype == np.float32
        np.testing.assert_equal(found, rounded_mlp(model, paddle.to_tensor(inputs), "bfloat16").numpy())
        engine.step(inputs, labels)


def test_a_static_script_trains_in_mixed_precision():
    expected = plain_run((8,))[1]
    with static_mode():
        paddle.seed(0)
        main, startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(main, startup):
            _, loss = network(-1)
        trainer = auto.parallelize(loss, momentum(), amp("float16", "o2", custom_black_varnames=["^first"]))
        trainer.run(feed=feeds((8,))[0])
        kept = {name for name, v in trainer._session.plan.graph.variables.items() if v.value.dtype == "float32"}
        assert kept == {"first.weight", "first.bias"}
        for name, value in trainer.state_dict().items():
            np.testing.assert_allclose(value, expected[name], atol=1e-4)


def test_a_gpu_program_uses_low_precision_kernels_and_a_cpu_program_widens_them():
    gpu, cpu = (dry(GPT_TASK, amp("float16"), device=device) for device in ("gpu", "cpu"))
    assert types(gpu.plan(0).graph, "matmul") == {"float16"}
    assert types(gpu.plan(0).graph, "softmax") == types(cpu.plan(0).graph, "matmul") == {"float32"}
    assert "tensor<8x8x48xf16>" in dry_run_text.text(gpu, pir=True)
    assert not gpu.notes
    (note,) = cpu.notes
    assert "emulated" in note
    assert cpu.figures()[0].activation_bytes == gpu.figures()[0].activation_bytes


def test_o2_keeps_the_scales_and_statistics_of_norms_in_float32():
    graph = gpu_graph(GPT_TASK, amp("bfloat16", "o2"))
    wide = {name for name, variable in graph.variables.items() if variable.value.dtype == "float32"}
    assert wide == {name for name in graph.variables if "norm" in name}
    norms = {tuple(value.dtype for value in op.results) for op in graph.ops if op.kind == "layer_norm"}
    assert norms == {("bfloat16", "float32", "float32")}
    assert types(graph, "softmax") == {"bfloat16"}  # the causal mask does not promote it


def test_the_measured_peak_falls():
    task = Task(lambda: GPT(32, 64, 1, 8, 16), tokens(16))
    assert peak_of_update(task, amp("bfloat16", "o2"), 64) < 0.7 * peak_of_update(task, {}, 64)


def test_lists_take_old_names_and_override_the_defaults():
    strategy = amp("float16", custom_white_list=["softmax", "elementwise_add"], custom_black_list=["matmul_v2"])
    graph = gpu_graph(SMALL_GPT, strategy)
    assert types(graph, "matmul") == {"float32"}
    assert types(graph, "softmax") == types(graph, "add", "blocks") == {"float16"}


def test_paddles_own_lists_are_accepted():
    lists = {"custom_white_list": sorted(amp_lists.WHITE_LIST), "custom_black_list": sorted(amp_lists.FP16_BLACK_LIST)}
    assert types(gpu_graph(RELU_TASK, amp("float16", **lists)), "matmul") == {"float16"}
    assert [current_name(name) for name in ("reduce_sum", "reshape2", "lookup_table_v2", "batch_norm_")] == [
        "sum",
        "reshape",
        "embedding",
        "batch_norm",
    ]


@pytest.mark.parametrize(("promote", "residual"), [(True, "float32"), (False, "float16")])
def test_use_promote_decides_the_type_of_a_mixed_sum(promote, residual):
    graph = gpu_graph(SMALL_GPT, amp("float16", use_promote=promote))
    assert {op.result.dtype for op in graph.ops if (op.kind, op.layer, op.role) == ("add", "blocks.0", "forward")} == {
        residual
    }


def test_named_layers_and_their_weights_stay_in_float32():
    graph = gpu_graph(SMALL_GPT, amp("float16", "o2", custom_black_varnames=[r"0\.mlp$"]))
    assert (types(graph, "matmul", "blocks.0.mlp"), types(graph, "matmul", "blocks.1")) == ({"float32"}, {"float16"})
    assert graph.variables["blocks.0.mlp.up.weight"].value.dtype == "float32"


def test_the_weights_of_pieces_are_never_rounded():
    everything = ["multiply", "divide", "sum", "mean", "scale", "add"]
    graph = gpu_graph(SMALL_GPT, merged(3, **amp("bfloat16", custom_white_list=everything, use_promote=False)))
    (total,) = (op for op in graph.ops if op.kind == "batch_sum")
    weighing = [op for op in graph.ops if total.result in op.inputs or total.args[0] in op.results]
    assert {op.result.dtype for op in weighing if op.result.is_float} == {"float32"}


def test_a_constant_outside_the_range_of_float16_promotes_its_op():
    class Masked(nn.Linear):
        def forward(self, x):
            out = super().forward(x)
            return out.masked_fill(out > -1e4, -1e9), paddle.maximum(out, paddle.full([], 0.1))

    model, inputs = Masked(7, 5), np.zeros((2, 7), "float32")
    engine = auto.Engine(model, strategy=amp("float16"))
    ((masked, raised),) = engine.predict(list(inputs), test_sample_split=1, batch_size=2, verbose=0)
    assert (masked == -1e9).all()
    assert (raised == np.float16(0.1)).all()


class Guarded(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(7, 7), nn.Linear(7, 5)

    def forward(self, x):
        x = self.first(x)
        with auto.amp_guard():
            return self.second(x)


@pytest.mark.parametrize(("dtype", "field"), [("float16", "use_fp16_guard"), ("bfloat16", "use_bf16_guard")])
def test_with_a_guard_only_the_ops_within_are_cast(dtype, field):
    graph = gpu_graph(Task(Guarded, features(7)), amp(dtype, "o2", **{field: True}))
    assert (types(graph, "matmul", "first"), types(graph, "matmul", "second")) == ({"float32"}, {dtype})


def test_paddles_guard_leaves_no_mark_on_an_op():
    with static_mode(), paddle.static.program_guard(paddle.static.Program()):
        x = paddle.static.data("x", [2])
        with paddle.static.amp.fp16_guard():
            assert set(paddle.tanh(x).get_defining_op().attrs()) <= {"op_callstack", "stop_gradient"}


def test_casts_round_to_the_nearest_and_overflow():
    values = paddle.to_tensor([1 + 2**-8 + 2**-10, 1 + 2**-11 + 2**-13, 65520])
    assert rounded(values, "bfloat16").tolist() == [1 + 2**-7, 1, 65536]
    assert rounded(values, "float16").tolist() == [1 + 2**-8 + 2**-10, 1 + 2**-10, np.inf]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"custom_black_list": ["matmull"]}, "custom_black_list: .* 'matmull'; did you mean matmul"),
        ({"custom_black_list": ["reduce_sum"], "custom_white_list": ["sum"]}, "sum is in custom_white_list too"),
        ({"custom_black_varnames": ["0.wieght"]}, "matches no layer or parameter; the nearest are 0.weight"),
        ({"use_fp16_guard": True}, r"use_fp16_guard: no op was built inside `with auto.amp_guard\(\)"),
    ],
)
def test_refusals(fields, message):
    with pytest.raises(auto.StrategyError, match=message):
        dry(RELU_TASK, amp("float16", **fields))


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"use_master_grad": True}, "use_master_grad"),
        ({"use_bf16_guard": True}, "use_bf16_guard"),
        ({"use_dynamic_loss_scaling": False, "incr_ratio": 4}, "incr_ratio"),
    ],
)
def test_settings_without_effect_are_reported(fields, field):
    (note,) = dry(RELU_TASK, amp("float16", **fields), device="gpu").notes
    assert note.startswith(f"amp.{field} has no effect")
