"""An axis that only a field and a pass know trains, evaluates and is saved like ours."""

import extra_axis
import numpy as np
from cases import case, run_cases
from parity import MLP_TASK, adamw, as_tensors, assert_matches, assert_same_weights, merged, sharded
from workers.checkpoints import shared_folder

from autostrategy import auto

XP = {"xp": 2}


@case(2, alone={"mesh": XP}, merged=merged(2, mesh=XP, fused_passes={"enable": True}))
@case(4, mp={"mesh": XP | {"mp": 2}}, pp={"mesh": XP | {"pp": 2}}, dp={"mesh": XP})
@case(4, stage3={"mesh": XP} | sharded(3, enable_overlap=True, grad_bucket_size_numel=40))
def it_matches_one_device_and_its_checkpoint_loads_without_it(strategy):
    with extra_axis.installed(), shared_folder() as folder:
        engine = assert_matches(MLP_TASK, strategy, adamw)
        assert engine._session.plan.graph.variables["0.weight"].value.shape[0] == 4  # of 7 rows
        engine.save(folder)
        model = MLP_TASK.build()
        other = auto.Engine(model, MLP_TASK.loss, adamw(model))
        other.load(folder)
        (batch,) = MLP_TASK.batches([8])
        expected = MLP_TASK.loss(model(*as_tensors(batch[0])), *as_tensors(batch[1])).item()
        np.testing.assert_allclose([engine.step(*batch), other.step(*batch)], expected, rtol=1e-5)
        assert_same_weights(other.state_dict(), engine.state_dict())


if __name__ == "__main__":
    run_cases()
