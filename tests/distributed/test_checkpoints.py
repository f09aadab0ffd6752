from cases import as_tests
from launching import run_ranks
from parity import MLP_TASK, assert_same_weights
from saved import Samples, engine_for, plain_weights, warm_adamw

test_on_ranks = as_tests("checkpoints")


def test_a_killed_job_goes_on_when_it_is_started_again(tmp_path):
    assert run_ranks("restart.py", 2, tmp_path, check=False).returncode
    log = run_ranks("restart.py", 2, tmp_path).logs[0]
    assert "after 1 epochs and 1 steps" in log and "epoch 1/3" not in log
    engine = engine_for(optimizer=None)
    engine.load(tmp_path)
    assert_same_weights(engine.state_dict(), plain_weights(MLP_TASK, warm_adamw, 3 * Samples(11).batches(4)))
