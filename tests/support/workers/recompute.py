"""Recompute with other features, on real ranks."""

from cases import case, run_cases
from parity import GPT_TASK, MLP_TASK, assert_matches, clipped_sgd, merged, sgd, sharded
from runs import dry

ON = {"recompute": {"enable": True}}
THREE = {"activation_checkpointing": {"number_checkpoints": 3}}
STAGE_3 = sharded(3, enable_overlap=True, grad_bucket_size_numel=1500)


def pipelined(mode, **more):
    return {"pipeline": {"enable": True, "pp_degree": 2, "accumulate_steps": 2, "schedule_mode": mode, **more}}


@case(
    2,
    stage3=(merged(2, **STAGE_3, **THREE), clipped_sgd),
    zero_bubble=({**pipelined("ZBH1"), **THREE}, sgd),
    interleaved=({**pipelined("VPP", vpp_degree=2), **ON}, clipped_sgd),
)
def gpt_matches_one_device(strategy, optimizer):
    assert_matches(GPT_TASK, strategy, optimizer, sizes=(8, 5))


@case(2, plain=({}, False), one_buffer=({}, True))
def partitioned_checkpoints_are_halved_and_gathered(mesh, contiguous):
    fields = {"partition_activations": True, "contiguous_memory_optimization": contiguous}
    whole, halved = ({"mesh": {"mp": 2, **mesh}, **more} for more in (ON, {"activation_checkpointing": fields}))
    kept = [dry(GPT_TASK, each, 2).figures()[0].activation_bytes for each in (whole, halved)]
    assert kept[0] - kept[1] == 4 * (8 * 8 * 16 * 4) // 2
    assert_matches(GPT_TASK, halved, sizes=(8,))


@case(2, sequence_parallel=(GPT_TASK, True, 4), partial_sums=(MLP_TASK, False, 8))
def only_checkpoints_that_are_equal_on_all_ranks_are_partitioned(task, sp, number):
    fields = {"partition_activations": True, "number_checkpoints": number}
    assert_matches(task, {"mesh": {"mp": 2, "sp": sp}, "activation_checkpointing": fields}, sizes=(3,))


if __name__ == "__main__":
    run_cases()
