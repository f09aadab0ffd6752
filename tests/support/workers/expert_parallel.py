"""Mixtures whose experts are spread over ranks train as on one device."""

import numpy as np
import paddle
from cases import case, run_cases
from mixtures import NEVER, is_experts, plain_loss, task
from parity import (
    Task,
    adamw,
    as_tensors,
    assert_matches,
    assert_same_weights,
    clipped_sgd,
    eager_step,
    engine_on,
    merged,
    sgd,
    sharded,
    weights_of,
)
from varying import trained
from workers.checkpoints import shared_folder

EP2, EP4 = {"mesh": {"ep": 2}}, {"mesh": {"ep": 4}}
RECOMPUTE, FUSED = {"recompute": {"enable": True}}, {"fused_passes": {"enable": True}}
SIZES = (8, 8)


def ops(engine, axis="ep"):
    return [op.kind for op in engine._session.plan.graph.ops if op.mesh_axis == axis]


def assert_sends_tokens(engine):
    assert "all_to_all" in ops(engine) and "all_gather" not in ops(engine), ops(engine)


def held(engine, slot):
    """The elements of experts that this rank has allocated."""
    buckets = (each for each in engine._session.placed.buckets.values() if any(map(is_experts, each.members)))
    return sum(each.slot(slot).stop - each.slot(slot).start for each in buckets)


@case(
    2,
    gathering=task("gathering"),
    stacked=task("gathering", stacked=True, blocks=1),
    masking=task("masking", blocks=1),
    annotated=task("annotated", stacked=True),
    dropping=task("dropping", stacked=True, blocks=1, function="along_axis_1"),
    annotated_list=task("annotated", blocks=1, k=1),
    sorting=task("sorting", plain_loss, blocks=1),
)
def each_way_to_write_a_mixture_sends_its_tokens(mixture):
    assert_sends_tokens(assert_matches(mixture, EP2, clipped_sgd, (8, 3, 1)))


@case(
    2,
    skipping=(task("skipping", starved=True, blocks=1), False),
    busy=(task("looping_over_busy", stacked=True, starved=True, blocks=1), None),
    sorting=(task("sorting", starved=True, blocks=1), False),
    faking=(task("faking", plain_loss, starved=True, blocks=1), True),
    gathering=(task("gathering", starved=True, blocks=1), True),
)
def an_expert_without_tokens_decays_only_if_it_does_on_one_device(mixture, decays):
    engine = assert_matches(mixture, EP2, adamw, SIZES)
    assert_sends_tokens(engine)
    if decays is not None:
        name = f"blocks.0.mixture.experts.{NEVER}.up.weight"
        assert np.array_equal(engine.state_dict()[name], weights_of(mixture.build())[name]) != decays


@case(
    2,
    batched=task("batched", stacked=True, blocks=1),
    penalized=task("gathering", penalized=True, blocks=1),
    centred=task("annotated", plain_loss, stacked=True, blocks=1, function="centred"),
    counting=task("annotated", plain_loss, stacked=True, blocks=1, function="counting"),
)
def other_readers_get_gathered_weights_and_a_note(mixture):
    engine = assert_matches(mixture, EP2, sgd, SIZES)
    assert "all_gather" in ops(engine) and any("the ep ranks gather it" in note for note in engine._session._told)


@case(
    2,
    stage3=(task("skipping"), EP2 | sharded(3) | RECOMPUTE | FUSED),
    merged=(task("faking", plain_loss, starved=True, blocks=1), merged(2, **EP2, **RECOMPUTE)),
    rounds=(task("gathering"), merged(2, **EP2)),
    offload=(task("annotated", stacked=True), EP2 | sharded(2) | {"offload": {"optimizer": {"device": "cpu"}}}),
)
@case(
    4,
    ep4=(task("skipping", starved=True, blocks=1), EP4),
    stage1=(task("gathering", stacked=True, blocks=1), EP2 | sharded(1)),
    mp=(task("gathering"), {"mesh": {"ep": 2, "mp": 2, "sp": True}}),
    mp_stacked=(task("annotated", stacked=True), {"mesh": {"ep": 2, "mp": 2}} | RECOMPUTE),
    pp=(
        task("sorting", plain_loss),
        {"mesh": {"ep": 2, "pp": 2}, "pipeline": {"accumulate_steps": 2, "schedule_mode": "ZBH1"}},
    ),
    cp=(task("annotated", stacked=True), {"mesh": {"ep": 2, "cp": 2}} | sharded(3)),
)
def it_combines_with(mixture, strategy):
    engine = assert_matches(mixture, strategy, adamw, SIZES)
    assert_sends_tokens(engine)
    if strategy["mesh"].get("mp"):
        variables = engine._session.plan.graph.variables
        assert all(
            v.value.sharding.over("mp") for n, v in variables.items() if is_experts(n) and len(v.value.shape) > 1
        )


@case(2, listed=(task("gathering"), "bfloat16"), stacked=(task("annotated", stacked=True), "float16"))
def amp_sends_low_precision_and_matches_amp_without_ep(mixture, dtype):
    amp, engines = {"amp": {"enable": True, "dtype": dtype, "level": "o2", "init_loss_scaling": 64}}, []
    for strategy in (amp | EP2, amp):
        model = mixture.build()
        engines.append(engine_on(mixture, model, sgd(model), strategy))
        engines[-1].step(*mixture.batches([8])[0])
    sent = {op.result.dtype for op in engines[0]._session.plan.graph.ops if op.kind == "all_to_all"}
    assert sent == {dtype}
    start, (found, expected) = weights_of(mixture.build()), (each.state_dict() for each in engines)
    largest = max(np.abs(expected[key] - start[key]).max() for key in start)
    assert max(np.abs(found[key] - expected[key]).max() for key in start) < 0.02 * largest


@case(4, listed=(task("gathering"), EP2 | sharded(3), 4), stacked=(task("annotated", stacked=True), EP4, 4))
@case(2, listed2=(task("gathering"), EP2, 2))
def a_rank_holds_its_share_and_a_checkpoint_loads_under_any_layout(mixture, strategy, parts):
    (first, second, third), plain, model = mixture.batches([8, 8, 8]), mixture.build(), mixture.build()
    theirs, engine = adamw(plain), engine_on(mixture, model, adamw(model), strategy)
    total = sum(value.size for name, value in weights_of(plain).items() if is_experts(name))
    engine.step(*first)
    assert [held(engine, slot) for slot in ("param", "grad", "moment1", "moment2")] == [total // parts] * 4
    in_model = sum(p.size for name, p in model.named_parameters() if is_experts(name) and p._is_initialized())
    assert in_model <= total // parts
    with shared_folder() as folder:
        engine.save(folder / "spread")
        other = engine_on(mixture, model := mixture.build(), adamw(model), {})
        other.load(folder / "spread")
        other.step(*second)
        other.save(folder / "whole")
        engine.load(folder / "whole")
        engine.step(*third)
    for batch in (first, second, third):
        eager_step(plain, mixture.loss, theirs, *batch)
    assert_same_weights(engine.state_dict(), weights_of(plain))
    with paddle.no_grad():
        expected = mixture.loss(*plain(*as_tensors(first[0])), *as_tensors(first[1])).item()
    found = engine.evaluate(list(zip(*first)), batch_size=8, verbose=0)["loss"]
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@case(2)
def hooks_and_an_optimizer_of_ones_own_see_each_experts_whole_gradient():
    listed = task("gathering", blocks=1)

    def hooked():
        model = listed.make()
        for param in model.blocks[0].mixture.experts[3].parameters():
            param.register_hook(lambda grad: grad / (1 + grad.norm()))
        return model

    def rmsprop(model):
        return paddle.optimizer.RMSProp(0.01, epsilon=1e-3, parameters=model.parameters())

    assert_matches(Task(hooked, listed.batch, listed.loss), EP2, rmsprop, SIZES)


@case(2)
def batches_of_any_length_share_a_plan():
    stacked = task("annotated", stacked=True, blocks=1)
    varying = Task(stacked.make, lambda rng, samples, length: rng.integers(0, 16, (2, samples, length)), stacked.loss)
    assert trained(varying, [(5,), (6,), (7,), (9,)], EP2)[-1]


if __name__ == "__main__":
    run_cases()
