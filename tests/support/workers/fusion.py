"""Fused kernels under each way of dividing the work between two ranks."""

from cases import case, run_cases
from parity import GPT_TASK, LLAMA_TASK, assert_matches, clipped_sgd, merged, sgd, sharded

_LAYOUTS = {
    "dp": merged(2, dp_optimization={"enable": True}),
    "stage1": sharded(1),
    "stage3": merged(2, **sharded(3, enable_overlap=True)),
    "recompute": {**sharded(2), "recompute": {"enable": True}},
    "zero_bubble": {"mesh": {"pp": 2}, "pipeline": {"enable": True, "schedule_mode": "ZBH1", "accumulate_steps": 2}},
    "mp": {"mesh": {"mp": 2}},
    "sp": {"mesh": {"mp": 2, "sp": True}},
}


@case(2, **_LAYOUTS)
def weights_match(strategy):
    for task, optimizer in ((GPT_TASK, sgd), (LLAMA_TASK, clipped_sgd)):
        engine = assert_matches(task, {**strategy, "fused_passes": {"enable": True}}, optimizer, sizes=(8, 8))
        kinds = {op.kind for op in engine._session.plan.graph.ops}
        assert {"attention", "linear_weight_grad"} <= kinds
        assert not kinds & {"matmul", "matmul_grad", "softmax", "add_grad", "layer_norm", "rsqrt"}, kinds


if __name__ == "__main__":
    run_cases()
