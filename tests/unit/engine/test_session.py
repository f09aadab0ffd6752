"""An update in its two steps, against plain Paddle."""

import pytest
from parity import MLP_TASK, adamw, assert_same_weights, merged, weights_of
from saved import Samples, plain_weights

from autostrategy.backend.capture.tracer import LayerModel
from autostrategy.engine.batch import Batch
from autostrategy.engine.session import Session

FIRST, SECOND = Samples(8).batches(4)


def session_for(strategy=None):
    model = MLP_TASK.build()
    return Session(LayerModel(model, MLP_TASK.loss), adamw(model), strategy)


@pytest.mark.parametrize("strategy", [None, merged(2)])
def test_only_the_second_step_changes_the_weights(strategy):
    session = session_for(strategy)
    session.forward_backward(Batch.of(*FIRST))
    assert session.updates == 0
    assert_same_weights(session.state_dict(), weights_of(MLP_TASK.build()))
    session.update()
    assert session.updates == 1
    assert_same_weights(session.state_dict(), plain_weights(MLP_TASK, adamw, [FIRST]))


def test_gradients_that_no_update_used_are_dropped():
    session = session_for()
    session.forward_backward(Batch.of(*FIRST))
    session.run("train", Batch.of(*SECOND))
    assert_same_weights(session.state_dict(), plain_weights(MLP_TASK, adamw, [SECOND]))
    with pytest.raises(RuntimeError, match="no gradients to apply"):
        session.update()
