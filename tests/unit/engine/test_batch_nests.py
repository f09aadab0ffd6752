"""Batches as the libraries pass them train to eager Paddle's weights, whole and in micro-batches."""

from dataclasses import dataclass

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from nests import (
    CASES,
    CAUSAL,
    DETECTION,
    Case,
    Net,
    both,
    eager,
    floats,
    listed_boxes,
    recognition,
    rng,
    samples_of,
    scenes,
    sgd,
    tensors,
    text,
)
from parity import merged

from autostrategy import auto

MERGE = merged(3)


def assert_weights(engine, weights):
    for key, array in engine.state_dict().items():
        np.testing.assert_allclose(array, weights[key], atol=1e-6)


def count_traces(engine):
    model, traces = engine._session.model, []
    trace = model.trace
    model.trace = lambda *args: traces.append(args[0]) or trace(*args)
    return traces


@pytest.mark.parametrize("strategy", [None, MERGE], ids=["whole", "merged"])
@pytest.mark.parametrize("name", CASES)
def test_a_step_is_eager_paddles(name, strategy):
    case = CASES[name]
    losses, weights = eager(case)
    engine = case.engine(strategy)
    np.testing.assert_allclose([engine.step(*batch) for batch in case.batches()], losses, rtol=1e-5)
    assert_weights(engine, weights)


@pytest.mark.parametrize("name", CASES)
def test_a_dry_run_says_when_a_batch_stays_whole(name):
    case = CASES[name]
    text = case.engine(None).dry_run(*case.batches()[0], world_size=2)
    assert ("the batch is not divided" in " ".join(text.split())) == case.stays_whole


def test_other_boxes_file_names_and_unread_counters_need_no_new_plan():
    batches = [(scenes(rng(seed), 6) | {"iteration": seed},) for seed in range(7)]
    engine = DETECTION.engine(merged(2))
    traces = count_traces(engine)
    losses = [engine.step(*batch) for batch in batches[:4]]
    traces.clear()
    losses += [engine.step(*batch) for batch in batches[4:]]
    assert not traces
    np.testing.assert_allclose(losses, eager(DETECTION, batches)[0], rtol=1e-5)


def test_a_number_that_the_model_reads_is_followed_however_often_it_changes():
    batches = [(scenes(rng(), 2) | {"epoch_id": epoch},) for epoch in (0, 1, 0, 2, 1, 0, 0)]
    engine = DETECTION.engine(None)
    np.testing.assert_allclose([engine.step(*batch) for batch in batches], eager(DETECTION, batches)[0], rtol=1e-5)


def test_strings_that_the_model_ignores_need_no_new_plan():
    batch = text(rng(), 4)
    engine = CAUSAL.engine(None)
    traces = count_traces(engine)
    for ids in ("abcd", "efgh"):
        engine.step(batch | {"id": list(ids)})
    assert traces == ["train"]
    assert_weights(engine, eager(CAUSAL, [(batch,)] * 2)[1])


@pytest.mark.parametrize("workers", [None, 0, 1], ids=["dataset", "loader", "workers"])
def test_fit_binds_dict_samples_by_keyword_in_any_order(workers):
    batch = text(rng(), 4)
    samples = [dict(list(sample.items())[:: 1 - 2 * (i % 2)]) for i, sample in enumerate(samples_of(batch))]
    data = samples if workers is None else paddle.io.DataLoader(samples, batch_size=4, num_workers=workers)
    engine, (losses, weights) = CAUSAL.engine(MERGE), eager(CAUSAL, [(batch,)])
    assert engine.fit(data, batch_size=4, verbose=0).history["loss"] == pytest.approx(losses)
    assert_weights(engine, weights)


def test_evaluate_predict_cost_and_export_take_keywords(tmp_path):
    batch, model = text(rng(), 5), CAUSAL.model()
    loss, logits, _ = model(**tensors(batch))
    engine = CAUSAL.engine(MERGE, metrics=paddle.metric.Accuracy())
    logs = engine.evaluate(samples_of(batch), batch_size=5, verbose=0)
    assert logs["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert logs["acc"] == pytest.approx((logits.numpy().argmax(-1) == batch["labels"][..., 0]).mean())
    ((predicted,),) = engine.predict(samples_of(batch), batch_size=5, verbose=0)
    np.testing.assert_allclose(predicted, logits, atol=1e-6)
    assert engine.get_feed_name_list()[:2] == ["input_ids", "attention_mask"]
    assert engine.run(batch, mode="eval")["loss"] == pytest.approx(loss.item(), rel=1e-5)
    engine.save(tmp_path / "model", training=False)
    exported = paddle.jit.load(str(tmp_path / "model"))(*tensors([batch["input_ids"][:2], batch["attention_mask"][:2]]))
    np.testing.assert_allclose(exported, logits[:2], atol=1e-6)


@pytest.mark.parametrize("workers", [0, 1])
def test_every_term_is_logged_for_the_whole_batch_and_a_detector_is_exported(workers, capsys, tmp_path):
    batch = scenes(rng(), 4)
    terms = DETECTION.model()(tensors(batch))
    engine = DETECTION.engine(MERGE)
    data = paddle.io.DataLoader(samples_of(batch), batch_size=4, collate_fn=listed_boxes, num_workers=workers)
    history = engine.fit(data).history
    printed = capsys.readouterr().out
    for name in ("loss", "loss_box", "loss_size"):
        assert history[name] == pytest.approx([terms[name].item()], rel=1e-5)
        assert f"{name} {history[name][0]:.4f}" in printed
    assert "bbox" not in history
    ((boxes,),) = engine.predict(data, verbose=0)
    engine.save(tmp_path / "model", training=False)
    exported = paddle.jit.load(str(tmp_path / "model"))(paddle.to_tensor(batch["image"][:3]))
    np.testing.assert_allclose(exported, boxes[:3], atol=1e-6)


def on_the_host(model, batch):
    out = model(batch[0])
    return {"loss": F.cross_entropy(out, paddle.to_tensor(batch[1].numpy())), "each": out.sum(-1), "step": out.mean()}


@pytest.mark.parametrize("compute_loss", [recognition, on_the_host])
def test_compute_loss_serves_evaluate_metrics_and_predict(compute_loss):
    (x, y), model = both(rng(), 7), Net()
    collate = lambda samples: [*map(np.stack, zip(*samples)), {"scale": 0.5}]  # noqa: E731
    expected, logits = compute_loss(model, tensors([x, y, {"scale": 0.5}])), model(tensors(x)).numpy()
    engine = auto.Engine(model, metrics=paddle.metric.Accuracy(), strategy=MERGE, compute_loss=compute_loss)
    logs = engine.evaluate(list(zip(x, y)), batch_size=4, collate_fn=collate, verbose=0)
    terms = {"half": "half", "none": "none"} if compute_loss is recognition else {"loss_step": "step"}
    for logged, name in (terms | {"loss": "loss"}).items():
        assert logs[logged] == pytest.approx(float(expected[name]), rel=1e-5)
    assert "each" not in logs
    assert logs["acc"] == pytest.approx((logits.argmax(-1) == y).mean())
    ((predicted,),) = engine.predict([(row,) for row in x], batch_size=7, verbose=0)
    np.testing.assert_allclose(predicted, logits, atol=1e-6)


def test_keys_that_name_no_parameter_go_by_position_only_in_one_order():
    x, y = both(rng(), 4)
    model = Net()
    expected = F.cross_entropy(model(tensors(x)), tensors(y)).item()
    engine = auto.Engine(model, F.cross_entropy)
    samples = [{"image": row, "class": label} for row, label in zip(x, y)]
    assert engine.evaluate(samples, batch_size=4, verbose=0)["loss"] == pytest.approx(expected)
    samples[2] = dict(reversed(samples[2].items()))
    with pytest.raises(auto.ModelError, match="also come as class, image; keep them in one order"):
        engine.evaluate(samples, batch_size=4, verbose=0)


@dataclass
class Output:
    loss: paddle.Tensor
    logits: paddle.Tensor
    attentions: None = None


class Recording(Net):
    def forward(self, x, label):
        return Output(F.cross_entropy(self.net(x), label), self.net(x))


def test_a_dataclass_may_hold_the_loss():
    case = Case(Recording, lambda draw, n: (dict(zip(["x", "label"], both(draw, n))),), lambda m, b: m(**b).loss)
    engine = case.engine(None)
    np.testing.assert_allclose([engine.step(*batch) for batch in case.batches()], eager(case)[0], rtol=1e-5)


def test_a_fit_on_dicts_resumes(tmp_path):
    batches = [(scenes(rng(seed), 4),) for seed in range(2)]
    samples = [sample for (batch,) in batches for sample in samples_of(batch)]
    for epochs in (1, 2):
        engine = DETECTION.engine(None)
        history = engine.fit(samples, None, 4, epochs, save_dir=tmp_path, collate_fn=listed_boxes, verbose=0).history
    assert len(history["loss_box"]) == 2
    assert_weights(engine, eager(DETECTION, batches * 2)[1])


def test_bad_calls_are_explained():
    model = Recording()
    with pytest.raises(auto.ModelError, match="gives the model x, but it takes x, label; name the keys"):
        auto.Engine(model, optimizer=sgd(model)).step({"x": floats(rng(), 2, 5), "target": np.zeros(2, "int64")})
    with pytest.raises(auto.ModelError, match="both loss and compute_loss"):
        auto.Engine(model, F.cross_entropy, compute_loss=recognition)
    with pytest.raises(auto.ModelError, match=r"compute_loss\(model, batch\)"):
        auto.Engine(model, compute_loss=lambda batch: batch)
    with pytest.raises(auto.ModelError, match=r"'gt_bbox'\]\[:\] holds arrays of float32 .* and of int64"):
        DETECTION.engine(None).step(scenes(rng(), 2) | {"gt_bbox": [floats(rng(), 1, 4), np.ones((3, 4), "int64")]})
