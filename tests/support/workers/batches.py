"""Batches as the model libraries pass them, on real ranks."""

import numpy as np
import paddle
import pytest
from cases import case, run_cases
from nests import CASES, CAUSAL, DETECTION, eager, listed_boxes, rng, samples_of, scenes, tensors, text
from parity import merged

from autostrategy import auto
from autostrategy.comm import launched
from autostrategy.verify.verifier import verify

PIPELINE = {"mesh": {"pp": 2}, "pipeline": {"enable": True, "accumulate_steps": 2}}


def assert_weights(engine, weights):
    for key, array in engine.state_dict().items():
        np.testing.assert_allclose(array, weights[key], atol=1e-6)


@case(2, dp={}, pipeline=PIPELINE)
def every_nest_trains_as_on_one_device(strategy):
    for name, nest in CASES.items():
        if strategy and name == "strings that are read":  # its forward is one eager region, which a stage holds whole
            continue
        (losses, weights), engine = eager(nest), nest.engine(strategy)
        np.testing.assert_allclose([engine.step(*batch) for batch in nest.batches()], losses, rtol=1e-5, err_msg=name)
        assert_weights(engine, weights)


@case(2)
def ranks_bring_their_own_boxes():
    own = [[scenes(rng(seed), 4), scenes(rng(seed + 2), 2)] for seed in range(2)]
    own[0][1]["gt_bbox"] = [np.ones((count, 4), "float32") for count in (1, 3)]
    own[1][1]["gt_bbox"] = [np.ones((2, 4), "float32")] * 2  # only the batch before shows that these are by sample
    batches = [(listed_boxes(samples_of(first) + samples_of(second)),) for first, second in own]
    for strategy in ({"split_data": False}, merged(2, split_data=False)):
        (losses, weights), engine = eager(DETECTION, batches), DETECTION.engine(strategy)
        assert [engine.step(pair[launched()[0]]) for pair in own] == pytest.approx(losses, rel=1e-5)
        assert_weights(engine, weights)
    with pytest.raises(auto.ModelError, match="set split_data: true"):
        CASES["time first"].engine({"split_data": False}).step(*CASES["time first"].batches()[0])


@case(2, dataset=None, workers=1)
def ranks_read_their_rows_of_dict_samples(workers):
    batch = text(rng(), 5) | {"id": list("abcde")}
    samples = samples_of(batch)
    data = samples if workers is None else paddle.io.DataLoader(samples, batch_size=5, num_workers=workers)
    logits = CAUSAL.model()(**tensors(batch))[1].numpy()
    engine = CAUSAL.engine({}, metrics=paddle.metric.Accuracy())
    history = engine.fit(data, batch_size=5, verbose=0).history
    assert history["acc"] == pytest.approx([(logits.argmax(-1) == batch["labels"][..., 0]).mean()])
    assert_weights(engine, eager(CAUSAL, [(batch,)])[1])


@case(2, shared={}, shards={"dataset": {"enable": True, "num_shards": 2}}, own={"split_data": False})
def fit_collates_boxes_and_logs_the_whole_batchs_terms(strategy):
    batch, rank = scenes(rng(), 8), launched()[0]
    samples = samples_of(batch)[4 * rank : 4 * rank + 4] if strategy else samples_of(batch)
    engine, terms = DETECTION.engine(strategy), DETECTION.model()(tensors(batch))
    history = engine.fit(samples, batch_size=8, collate_fn=listed_boxes, verbose=0).history
    assert history["loss_box"] == pytest.approx([terms["loss_box"].item()], rel=1e-5)
    assert_weights(engine, eager(DETECTION, [(batch,)])[1])


@case(2)
def verify_takes_nests():
    for name in ("a mapping whole", "a dict per sample", "packed boxes"):
        engine, said = CASES[name].engine(merged(2)), []
        assert verify(engine._session, engine._runner.batch(*CASES[name].batches()[0]), said.append), said


if __name__ == "__main__":
    run_cases()
