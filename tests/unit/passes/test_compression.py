"""Compression on one device, beside the same arithmetic written out in eager Paddle."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from parity import ATOL, RTOL, Task, adamw, assert_same_weights, eager_step, features, merged, sgd, weights_of
from workers.compression import BATCHES, HALF, RECIPES, TASK, bits, engine_for, technique, trained

from autostrategy import auto

SMALL = Task(lambda: nn.Sequential(nn.Linear(8, 12), nn.Sigmoid(), nn.Linear(12, 4)), features(8, classes=4))


def compressing(task, layout=None, **techniques):
    model = task.build()
    return auto.Engine(model, task.loss, sgd(model), strategy={"compression_training": techniques, **(layout or {})})


def rounded(x, count, axis=None, largest=None):
    step = 2 * (np.abs(x).max(axis, keepdims=True) if largest is None else np.float32(largest)) / 2**count
    return np.clip(np.round(x / step), -(2 ** (count - 1)), 2 ** (count - 1) - 1) * step


def straight(x, change):
    return x + paddle.to_tensor(change(x.numpy()) - x.numpy())


def top_half(scores):
    return (scores > np.median(scores)).astype("float32")


def assert_follows(engine, forward, plain, also=(), after=lambda update: None):
    """`forward(x, update)` is what the engine should compute with `plain`'s weights."""
    optimizer = paddle.optimizer.SGD(0.1, parameters=[*plain.parameters(), *also])
    for update, batch in enumerate(SMALL.batches([6] * 4)):
        expected = eager_step(lambda x, update=update: forward(x, update), SMALL.loss, optimizer, *batch)
        np.testing.assert_allclose(engine.step(*batch), expected, rtol=RTOL, atol=ATOL)
        after(update)


def test_weights_are_rounded_then_masked_from_their_offsets():
    engine = compressing(
        SMALL,
        weight_quantization=technique(["0"], bits(4, 3), quantize_weight_in_forward=True, schedule_offset=1),
        sparse_pruning=technique(["0"], HALF, schedule_offset=2),
        activation_quantization=technique(["2"], {"bits": 4}, schedule_offset=3),
    )
    plain, masks = SMALL.build(), []

    def forward(x, update):
        weight = plain[0].weight
        if update == 2:
            masks.append(top_half(np.abs(weight.numpy())))
        if update >= 1:
            weight = straight(weight, lambda w: rounded(w, 4 if update == 1 else 3))
        hidden = F.sigmoid(F.linear(x, weight * paddle.to_tensor(masks[0]) if masks else weight, plain[0].bias))
        return plain[2](straight(hidden, lambda h: rounded(h, 4, -1)) if update == 3 else hidden)

    assert_follows(engine, forward, plain)
    assert_same_weights(engine.state_dict(), weights_of(plain) | {"0.weight": plain[0].weight.numpy() * masks[0]})


def test_weights_are_rounded_after_the_update_in_groups_of_output_features():
    engine = compressing(SMALL, weight_quantization=technique(["0"], bits(6), quantize_groups=12, schedule_offset=1))
    plain = SMALL.build()

    def after(update):
        if update >= 1:
            plain[0].weight.set_value(rounded(plain[0].weight.numpy(), 6, 0))

    assert_follows(engine, lambda x, update: plain(x), plain, after=after)
    assert_same_weights(engine.state_dict(), weights_of(plain))


def test_a_static_range_is_the_running_one_of_whole_batches():
    quantized = technique(["0"], {"bits": 4}, range_calibration="static")
    engine, plain, spans = compressing(SMALL, merged(3), activation_quantization=quantized), SMALL.build(), []

    def forward(x, update):
        now = np.array([x.numpy().min(), x.numpy().max()], "float64")
        spans.append(0.95 * spans[-1] + 0.05 * now if spans else now)
        return plain(straight(x, lambda x: rounded(x, 4, largest=np.abs(spans[-2]).max())) if update else x)

    assert_follows(engine, forward, plain)


def test_topk_scores_are_trained_through_the_mask():
    engine, plain = compressing(SMALL, row_pruning=technique(["0"], HALF, method="topk")), SMALL.build()
    engine.dry_run(*SMALL.batches([6])[0])
    name = "0.weight@row_pruning_scores"
    first = engine._session.model.weights[name].read().numpy().copy()
    scores = paddle.create_parameter([12], "float32", default_initializer=nn.initializer.Assign(first))
    assert_follows(engine, lambda x, _: plain[2](F.sigmoid(plain[0](x) * straight(scores, top_half))), plain, [scores])
    assert np.abs(scores.numpy() - first).max() > 1e-3
    np.testing.assert_allclose(engine._session.whole(name), scores.numpy(), atol=ATOL)


def test_a_pruned_channel_is_gone_from_the_layers_after_it():
    def make():
        layers = nn.Conv2D(3, 4, 3), nn.BatchNorm2D(4), nn.Sigmoid(), nn.Flatten(), nn.Linear(16, 5)
        return nn.Sequential(*layers)

    task = Task(make, features(3, 4, 4))
    kept = top_half(np.abs(weights_of(task.build())["0.weight"]).sum((1, 2, 3))) > 0
    engine = compressing(task, channel_pruning=technique(["0"], HALF, [["1", "4"]]))
    _, weights = trained(engine, task.batches([4, 4]))
    for key in ("0.weight", "1.weight", "1.bias", "4.weight"):
        assert weights[key].reshape(4, -1).any(1).tolist() == kept.tolist(), key


@pytest.mark.parametrize("pattern", ["4x1", "2:4"])
def test_snip_prunes_the_blocks_with_the_least_weight_times_gradient(pattern):
    pruning = technique(method="snip_momentum", dense_ratio=0.5, block_pattern=pattern, excluded_modules=["2"])
    plain, (batch,) = SMALL.build(), SMALL.batches([6])
    _, weights = trained(compressing(SMALL, sparse_pruning=pruning), [batch])
    SMALL.loss(plain(paddle.to_tensor(batch[0])), paddle.to_tensor(batch[1])).backward()
    scores = np.abs(plain[0].weight.numpy() * plain[0].weight.grad.numpy())
    if pattern == "4x1":
        kept = np.repeat(top_half(scores.reshape(8, 3, 4).sum(2)), 4, 1) > 0
    else:
        fours = scores.reshape(2, 4, 12)
        kept = (fours > np.median(fours, 1, keepdims=True)).reshape(8, 12)
    np.testing.assert_array_equal(weights["0.weight"] != 0, kept)
    assert weights["2.weight"].all()


def test_a_student_trains_as_a_model_with_only_its_layers(tmp_path):
    model, plain = TASK.build(), TASK.build()
    auto.Engine(plain, TASK.loss).save(tmp_path)
    reduction = {"enabled": True, "module_name_prefix": "blocks", "teacher_layer": [1]}
    engine = auto.Engine(
        model, TASK.loss, sgd(model), strategy={"compression_training": {"layer_reduction": reduction}}
    )
    engine.load(tmp_path)
    plain.blocks = nn.LayerList([plain.blocks[1]])
    assert engine.step(*BATCHES[0]) == pytest.approx(eager_step(plain, TASK.loss, sgd(plain), *BATCHES[0]), rel=RTOL)
    expected = {key.replace("blocks.0", "blocks.1"): value for key, value in weights_of(plain).items()}
    assert_same_weights(engine.state_dict(), expected)
    assert not model.blocks[0].mlp.up.weight._is_initialized()


def test_state_dict_of_pruned_heads_computes_what_the_engine_does():
    engine = compressing(TASK, head_pruning=technique(["attn.out"], HALF, [["qkv"]], num_heads=4, method="l1"))
    _, weights = trained(engine, BATCHES[:1])
    kept = weights["blocks.0.attn.out.weight"].reshape(4, -1).any(1)
    assert kept.sum() == 2
    assert weights["blocks.0.attn.qkv.weight"].reshape(16, 4, -1).any((0, 2)).tolist() == kept.tolist()
    plain = TASK.build()
    plain.set_state_dict(weights)
    assert engine.step(*BATCHES[1]) == pytest.approx(eager_step(plain, TASK.loss, sgd(plain), *BATCHES[1]), rel=1e-6)


@pytest.mark.parametrize("recipe", RECIPES)
def test_masks_scores_and_ranges_survive_a_resume(recipe, tmp_path):
    first, second = engine_for(recipe, {}, adamw), engine_for(recipe, {}, adamw)
    _, saved = trained(first, BATCHES[:1])
    first.save(tmp_path)
    second.load(tmp_path)
    np.testing.assert_equal(second.state_dict(), saved)
    np.testing.assert_equal(trained(second, BATCHES[1:]), trained(first, BATCHES[1:]))
    for name in first._session.model.weights.keys() - first._session.model.dropped.values():
        np.testing.assert_equal(second._session.whole(name), first._session.whole(name), name)


def test_going_on_without_compression_is_said_and_leaves_no_stale_masks(tmp_path, capsys):
    pruning = {"row_pruning": technique(["0"], HALF)}
    first, plain, again = compressing(SMALL, **pruning), compressing(SMALL), compressing(SMALL, **pruning)
    first.step(*SMALL.batches([6])[0])
    first.save(tmp_path / "pruned")
    plain.load(tmp_path / "pruned")
    assert "was trained with compression, which this strategy lacks" in capsys.readouterr().err
    plain.save(tmp_path / "plain")
    again.load(tmp_path / "plain")
    np.testing.assert_equal(again.state_dict(), plain.state_dict())


def test_a_static_script_is_compressed():
    techniques = {"row_pruning": technique(["linear"], HALF, method="topk")}
    paddle.enable_static()
    try:
        with paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
            loss = (nn.Linear(8, 4)(paddle.static.data("x", [-1, 8])) ** 2).mean()
            trainer = auto.parallelize(loss, paddle.optimizer.Adam(0.1), {"compression_training": techniques})
            trainer.run(feed={"x": np.ones((3, 8), "float32")}, fetch_list=[loss])
            weight, bias = trainer.state_dict().values()
            pruned = (weight == 0).all(0)
            assert (weight == 0).mean() == pruned.mean() == 0.5
            # A row that the update has just let back in still has its first bias, which is zero too.
            assert not bias[pruned].any()
    finally:
        paddle.disable_static()


@pytest.mark.parametrize(
    ("techniques", "message"),
    [
        ({"row_pruning": technique(["fc"], HALF)}, "g.modules: 'fc' matches no linear layer"),
        ({"row_pruning": technique(["2"], HALF, [["0"]])}, "related_modules: 0 has 8 inputs, but 2 has 4 outputs"),
        ({"head_pruning": technique(["2"], HALF, num_heads=5)}, "num_heads: 5 does not divide the 12 inputs"),
        ({"weight_quantization": technique(["0"], bits(8), quantize_groups=7)}, "quantize_groups: 7 does not divide"),
        ({"layer_reduction": {"enabled": True, "teacher_layer": [2]}}, "teacher_layer: 0 cannot be left out"),
        ({"layer_reduction": {"enabled": True, "teacher_layer": [2, 0]}}, "in rising order"),
    ],
)
def test_what_does_not_fit_the_model_is_refused(techniques, message):
    with pytest.raises(auto.StrategyError, match=message):
        compressing(SMALL, **techniques).step(*SMALL.batches([2])[0])
