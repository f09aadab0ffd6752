"""What only an accelerator does, on the simulated one."""

import tempfile
from pathlib import Path

import attentions
import mixtures
import paddle
import pytest
import sequences
from cases import case, run_cases
from dist_models import line, weights_in, with_split_weights
from host_work import work_of
from parity import (
    GPT_TASK,
    MLP_TASK,
    Task,
    adamw,
    assert_matches,
    assert_same_weights,
    eager_step,
    merged,
    sgd,
    sharded,
    tokens,
    weights_of,
)
from rounding import amp, assert_same_update
from runs import engine_for, trained

from autostrategy import dist
from autostrategy.backend import tensors
from autostrategy.graph.ops import Trait, has
from autostrategy.models.gpt import GPT
from autostrategy.models.llama import Llama

FUSED = {"fused_passes": {"enable": True}}
RECOMPUTED = {"recompute": {"enable": True}}
HALF = amp("float16", "o2", init_loss_scaling=1024)
LAYOUTS = {
    "dp": {},
    "merge": merged(2),
    "stage1": sharded(1, enable_overlap=True),
    "stage3": sharded(3, enable_overlap=True) | RECOMPUTED,
    "mp": {"mesh": {"mp": 2}, "mp_optimization": {"allreduce_matmul_grad_overlapping": True}},
    "sp": {"mesh": {"mp": 2, "sp": True}},
    "pp": {"mesh": {"pp": 2}, "pipeline": {"accumulate_steps": 4, "enable_send_recv_overlap": True}},
}
WIDE_GPT = Task(lambda: GPT(32, 32, 4, 3, 16), tokens())
WIDE_LLAMA = Task(lambda: Llama(32, 32, 4, 2, 2, 48), tokens())


def kinds(engine):
    return {op.kind for op in engine._session.plan.graph.ops}


def eagerly(task, sizes=(8, 8)):
    model = task.build()
    optimizer = sgd(model)
    for batch in task.batches(sizes):
        eager_step(model, task.loss, optimizer, *batch)
    return weights_of(model)


@case(2, **{name: (strategy,) for name, strategy in LAYOUTS.items()})
def the_host_waits_twice_and_meets_thrice_an_update(strategy):
    engine = engine_for(WIDE_GPT, strategy | FUSED | amp("bfloat16", "o2"), adamw)
    *_, work = (work_of(lambda batch=batch: engine.step(*batch)) for batch in WIDE_GPT.batches([8] * 3))
    assert work["syncs"] <= 2 and work["rendezvous"] <= 3, work
    if not strategy:
        assert work["executor_calls"] <= 4 and work["collectives"] <= 4 and work["optimizer_launches"] <= 2, work


@case(
    2,
    gpt=(WIDE_GPT, {"fused_gemm_epilogue"}),
    llama=(WIDE_LLAMA, {"rms_norm", "fused_rotary_position_embedding", "fused_linear_param_grad_add"}),
)
def fused_kernels_give_plain_paddles_weights(task, expected):
    assert kinds(assert_matches(task, FUSED, adamw)) >= expected


@case(2, **{name: (LAYOUTS[name],) for name in ("stage3", "sp", "pp")})
def flash_attention_stays_within_rounding_under_a_layout(strategy):
    engine = engine_for(WIDE_LLAMA, strategy | FUSED | HALF)
    for batch in WIDE_LLAMA.batches([8, 8]):
        engine.step(*batch)
    assert "flash_attn" in kinds(engine)
    assert_same_update(WIDE_LLAMA, engine.state_dict(), eagerly(WIDE_LLAMA), "float16")


@case(
    2,
    heads=(WIDE_GPT, "flash_attn"),
    keys=(Task(lambda: Llama(32, 32, 4, 1, 1, 48), tokens(7)), "flashmask_attention"),
    packed=(sequences.task(7, mask="packed", shared=1, blocks=1), "flashmask_attention"),
    sdpa=(attentions.task(attentions.sdpa(is_causal=True)), "flash_attn"),
)
def a_split_sequence_keeps_flash_attention(task, kernel):
    engine = engine_for(task, {"mesh": {"cp": 2}} | FUSED | HALF)
    engine.step(*task.batches([4])[0])
    assert kernel in kinds(engine), kinds(engine)
    assert_same_update(task, engine.state_dict(), eagerly(task, [4]), "float16")


@case(2, skipping=mixtures.task("skipping", starved=True, blocks=1), sorting=mixtures.task("sorting", blocks=1))
def tokens_travel_between_devices(task):
    assert "all_to_all" in kinds(assert_matches(task, {"mesh": {"ep": 2}}, adamw))


@case(1, **{name: name for name in attentions.SPELLINGS})
def a_spelling_of_attention_runs_on_its_kernel(name):
    task = attentions.task(attentions.SPELLINGS[name][0])
    engine = engine_for(task, FUSED | HALF)
    engine.step(*task.batches([4])[0])
    assert any(has(op, Trait.HOST_STATE) for op in engine._session.plan.graph.ops)
    assert_same_update(task, engine.state_dict(), eagerly(task, [4]), "float16")


@case(1, written_out=(attentions.with_dropout, HALF), sdpa=(attentions.sdpa(dropout_p=0.25), {}))
def recompute_replays_attention_dropout(attend, strategy):
    task, strategy = attentions.task(attend, layers=2), strategy | FUSED | {"seed": 1}
    expected = trained(task, strategy)
    assert_same_weights(
        trained(task, strategy | {"recompute": {"enable": True, "checkpoints": ["outputs.*"]}}), expected
    )
    with pytest.raises(AssertionError):
        assert_same_weights(trained(task, strategy | {"seed": 2}), expected)


@case(2, host=None, nvme="nvme")
def offloaded_states_leave_the_device_and_come_back_whole(device):
    task = Task(lambda: paddle.nn.Sequential(paddle.nn.Linear(7, 4096), paddle.nn.Linear(4096, 5)), MLP_TASK.batch)
    engine, (first, second) = engine_for(task, {}, adamw), task.batches([8, 8])
    engine.step(*first)
    before = tensors.peak_bytes(reset=True) and tensors.peak_bytes()
    with tempfile.TemporaryDirectory() as folder:
        engine.offload_states(device=device, nvme_path=device and folder)
        tensors.peak_bytes(reset=True)
        assert before - tensors.peak_bytes() >= 4 * 4 * 13 * 4096  # weights, gradients and two moments
        engine.reload_states()
    engine.step(*second)
    assert_same_weights(engine.state_dict(), trained(task, {}, adamw))


@case(2, host="cpu", nvme="nvme")
def offloaded_weights_and_moments_match_one_device(device):
    with tempfile.TemporaryDirectory() as folder:
        place = {"device": device, "pin_memory": True} | ({"nvme_path": folder} if device == "nvme" else {})
        assert_matches(
            GPT_TASK, sharded(3, enable_overlap=True) | {"offload": {"optimizer": place, "param": place}}, adamw
        )


class Scaled(paddle.nn.Linear):
    def __init__(self):
        super().__init__(7, 5)
        self.register_buffer("scale", paddle.to_tensor([1.0, 2.0, 3.0, 4.0, 5.0], place=paddle.CPUPlace()))

    def forward(self, x):
        return super().forward(x) * self.scale


@case(2)
def a_buffer_may_lie_on_the_host():
    assert_matches(Task(Scaled, MLP_TASK.batch), sharded(3))


@case(1)
def checkpoints_of_recompute_go_to_the_host():
    engine = assert_matches(GPT_TASK, RECOMPUTED | {"activation_checkpointing": {"cpu_checkpointing": True}})
    assert work_of(lambda: engine.step(*GPT_TASK.batches([8])[0]))["copies_out"] > 3


@case(2)
def a_checkpoint_resumes_under_another_layout():
    first, second = GPT_TASK.batches([8, 8])
    saver, loader = (engine_for(GPT_TASK, LAYOUTS[name], adamw) for name in ("stage3", "mp"))
    with tempfile.TemporaryDirectory() as own:
        folder = Path(saver._session.join().exchange(own, "the folder")[0])
        saver.step(*first)
        saver.save(folder / "saved")
        loader.load(folder / "saved")
        loader.step(*second)
        saver._session.join().barrier("reading the folder")
    assert_same_weights(loader.state_dict(), trained(GPT_TASK, {}, adamw))


@case(2)
def a_dist_models_state_dict_goes_on_under_another_layout():
    first, second = MLP_TASK.batches([8, 8])
    split, whole = with_split_weights(MLP_TASK.build(), line()), MLP_TASK.build()
    saver = dist.to_static(split, None, MLP_TASK.loss, adamw(split))
    optimizer = dist.shard_optimizer(adamw(whole), dist.ShardingStage3("x", line()))
    loader = dist.to_static(whole, None, MLP_TASK.loss, optimizer)
    with tempfile.TemporaryDirectory() as own:
        folder = Path(saver._session.join().exchange(own, "the folder")[0])
        saver(*first)
        dist.save_state_dict(saver.state_dict(), folder)
        dist.load_state_dict(loader.state_dict(), folder)
        loader(*second)
        dist.barrier()
    assert_same_weights(weights_in(loader), trained(MLP_TASK, {}, adamw))


if __name__ == "__main__":
    run_cases()
