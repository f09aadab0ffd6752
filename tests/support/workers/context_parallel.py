"""Models whose sequences are split over ranks train as on one device."""

import numpy as np
import runs
from cases import case, run_cases
from parity import (
    GPT_TASK,
    LLAMA_TASK,
    MLP_TASK,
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
from rounding import amp, assert_same_update
from sequences import centred, clipped, picked_loss, running_mean, task, tokens
from varying import trained
from workers.checkpoints import shared_folder

from autostrategy.backend import tensors
from autostrategy.models.llama import Llama

CP2, CP4 = {"mesh": {"cp": 2}}, {"mesh": {"cp": 4}}
RECOMPUTE, FUSED = {"recompute": {"enable": True}}, {"fused_passes": {"enable": True}}
HEADS, KEYS = "all_to_all_parts", "all_gather_parts"
SIZES = (4, 4)


def exchanges(engine):
    """Those that carry more than a number for each token."""
    ops = (op for op in engine._session.plan.graph.ops if op.mesh_axis == "cp" and op.role == "forward")
    return {op.kind for op in ops if len(op.result.shape) > 2}


def notes(engine):
    return [note for note in engine._session._told if "whole sequence" in note]


@case(
    2,
    heads=(task(7, mask="padded", blocks=1), CP2, HEADS),
    keys=(task(7, mask="packed", shared=1, blocks=1), CP2, KEYS),
    flat=(task(9, picked_loss, spelling="flat", blocks=1), CP2, HEADS),
    odd_heads=(task(8, heads=3, shared=3, mask="padded", blocks=1), CP2 | FUSED, KEYS),
    gpt=(GPT_TASK, CP2 | FUSED | RECOMPUTE, HEADS),
    merged=(task(7, mask="packed", shared=1, blocks=1), merged(2, **CP2, **sharded(2)), KEYS),
)
@case(
    4,
    short=(task(3, mask="padded", blocks=1), CP4, HEADS),
    grouped=(task(10, heads=16, shared=4, mask="packed", blocks=1), CP4 | FUSED, HEADS),
    mp=(GPT_TASK, {"mesh": {"cp": 2, "mp": 2, "sp": True}} | FUSED, HEADS),
    mp_keys=(
        LLAMA_TASK,
        {"mesh": {"cp": 2, "mp": 2}, "mp_optimization": {"replace_with_parallel_cross_entropy": True}},
        KEYS,
    ),
    pp=(task(7, shared=1), {"mesh": {"cp": 2, "pp": 2}, "pipeline": {"accumulate_steps": 2}} | RECOMPUTE, KEYS),
    dp=(task(7, mask="padded", blocks=1), CP2, HEADS),
)
def attention_is_split_by(sequence, strategy, exchange):
    engine = assert_matches(sequence, strategy, clipped_sgd, SIZES)
    assert exchanges(engine) == {exchange} and not notes(engine)


@case(
    2,
    cumsum=(running_mean, "cumsum needs"),
    sums=(centred, None),
    own_backward=(clipped, "an eager region needs"),
)
def an_op_over_positions(between, note):
    engine = assert_matches(task(7, blocks=1, between=between), CP2, sgd, SIZES)
    assert [note in each for each in notes(engine)] == [True] * bool(note)


@case(2)
def an_odd_length_is_padded_in_float16():
    decoder, half = task(7, mask="padded", blocks=1), amp("float16", "o2", init_loss_scaling=64)
    found, expected = (runs.trained(decoder, half | layout, sizes=[4]) for layout in (CP2, {"split_data": False}))
    assert_same_update(decoder, found, expected, "float16")


@case(2)
def a_model_without_a_sequence_gets_a_note():
    engine = assert_matches(MLP_TASK, CP2, sgd, SIZES)
    assert any("mesh.cp has no effect" in note for note in engine._session._told)


@case(2)
def batches_of_any_length_share_a_plan():
    decoder = task(7, mask="padded", blocks=1)
    varying = Task(decoder.make, lambda rng, samples, length: tokens(length)(rng, samples), decoder.loss)
    assert trained(varying, [(6,), (9,), (12,), (15,), (18,)], CP2)[-1]


@case(2)
def ranks_draw_other_dropout_masks():
    decoder = task(8, dropout=0.5, blocks=1)
    engine = engine_on(decoder, model := decoder.build(), sgd(model), CP2)
    engine.step(*decoder.batches([4])[0])
    assert [feed.axes for feed in engine._session.plan.graph.feeds.values() if feed.kind == "seed"] == [("cp",)]


@case(4)
def state_is_sharded_over_dp_and_cp_and_loads_under_any_layout():
    decoder = task(7, mask="padded", blocks=1)
    (first, second), plain, model = decoder.batches(SIZES), decoder.build(), decoder.build()
    theirs, engine = adamw(plain), engine_on(decoder, model, adamw(model), CP2 | sharded(3))
    engine.step(*first)
    assert all(4 * (each.stop - each.start) == each.bucket.numel for each in engine._session.placed.buckets.values())
    with shared_folder() as folder:
        engine.save(folder)
        other = engine_on(decoder, model := decoder.build(), adamw(model), CP4)
        other.load(folder)
        other.step(*second)
    for batch in (first, second):
        eager_step(plain, decoder.loss, theirs, *batch)
    assert_same_weights(other.state_dict(), weights_of(plain))
    (found,) = other.predict([(ids,) for ids in first[0]], batch_size=4, verbose=0)
    np.testing.assert_allclose(found[0], plain(*as_tensors(first[0])).numpy(), rtol=1e-4, atol=1e-5)


def _llama():
    return Llama(64, 64, 4, 2, 4, 176)


@case(4)
def four_ranks_hold_a_quarter_of_the_activations():
    peaks, long = [], Task(_llama, lambda rng, n: tuple(rng.integers(0, 64, (2, n, 256))))
    for strategy, samples in ((CP4, 2), ({}, 8)):  # without cp, each rank gets the same two samples
        engine, (batch,) = engine_on(long, model := long.build(), sgd(model), strategy), long.batches([samples])
        engine.step(*batch)
        tensors.peak_bytes(reset=True)
        idle = tensors.peak_bytes()
        engine.step(*batch)
        peaks.append(tensors.peak_bytes() - idle)
    assert peaks[0] < 0.35 * peaks[1], peaks


if __name__ == "__main__":
    run_cases()
