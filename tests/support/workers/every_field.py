"""The fields whose effect shows only between ranks. Each case is named after its field."""

import threading
import time
from unittest import mock

import numpy as np
import pytest
from cases import case, run_cases
from effects import LINEAR, engine_for
from parity import MLP_TASK, assert_same_weights, sgd
from saved import Samples, Stream, plain_weights

from autostrategy.comm import PeerError, world
from autostrategy.comm.p2p import P2PChannel


def summed_gradients_make_twice_the_step():
    (batch,), start = LINEAR.batches([4]), LINEAR.build().weight.numpy()
    steps = []
    for scales in (True, False):
        engine = engine_for(LINEAR, {"gradient_scale": scales})
        engine.step(*batch)
        steps.append(engine.state_dict()["weight"] - start)
    assert np.abs(steps[0]).max() > 1e-3
    np.testing.assert_allclose(steps[1], 2 * steps[0], atol=1e-6)


def each_rank_adds_its_own_samples(settings, before):
    """Both ranks bring the same four, so as two parts of one batch they count twice."""
    data = Samples(4)
    for given, samples in ((before, 4), (before | settings, 8)):
        engine = engine_for(MLP_TASK, given)
        assert engine.fit(Stream(data), batch_size=8, verbose=0).history["batch_size"] == [samples]
        assert_same_weights(engine.state_dict(), plain_weights(MLP_TASK, sgd, data.batches(4)))


def sends_leave_the_main_thread():
    send = P2PChannel._send
    for overlaps in (False, True):
        in_background = set()

        def recorded(*args, seen=in_background):
            seen.add(threading.current_thread() is not threading.main_thread())
            send(*args)

        settings = {"mesh.pp": 2, "pipeline.accumulate_steps": 2, "pipeline.enable_send_recv_overlap": overlaps}
        with mock.patch.object(P2PChannel, "_send", recorded):
            engine_for(MLP_TASK, settings).step(*MLP_TASK.batches([4])[0])
        assert in_background == {overlaps}


def a_late_rank_is_given_up_on():
    (batch,) = LINEAR.batches([4])
    engine_for(LINEAR, {}).step(*batch)
    late = world().rank == 1
    engine = engine_for(LINEAR, {"timeout": 2})
    engine.step(*batch)
    time.sleep(4 * late)
    with pytest.raises(PeerError, match=None if late else r"waited 2.* s for rank 1"):
        engine.step(*batch)


ON_RANKS = {
    "gradient_scale": (summed_gradients_make_twice_the_step,),
    "split_data": (each_rank_adds_its_own_samples, {"split_data": False}, {}),
    "dataset.enable": (each_rank_adds_its_own_samples, {"dataset.enable": True}, {"dataset.num_shards": 2}),
    "dataset.num_shards": (each_rank_adds_its_own_samples, {"dataset.num_shards": 2}, {"dataset.enable": True}),
    "pipeline.enable_send_recv_overlap": (sends_leave_the_main_thread,),
    "timeout": (a_late_rank_is_given_up_on,),  # last, as the ranks are out of step afterwards
}


@case(2, **ON_RANKS)
def changes_the_run(check, *args):
    check(*args)


if __name__ == "__main__":
    run_cases()
