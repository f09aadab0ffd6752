"""Runs cases one after another, on each rank of a job, and leaves a file for each result."""

import faulthandler
import gc
import json
import os
import pickle
import sys
import time
import traceback
from collections import Counter
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path

from autostrategy import auto
from autostrategy.engine.dry_run import DryRun
from autostrategy.graph.ops import Trait, has
from census import blocks
from census.case import seed
from census.layouts import BLOCKS, EAGER, FLASH, FLOPS, LAYOUTS, REFERENCE
from census.models import MODELS
from census.reference import Outcome, Reference, train_eagerly, weights_of

RANK, RANKS = int(os.environ.get("PADDLE_TRAINER_ID", 0)), int(os.environ.get("PADDLE_TRAINERS_NUM", 1))
UNFUSED = {"xlnet", "reformer"}  # a bias that is computed from activations, and an eager region
NUDGE = 2.0**-22
PATIENCE = 20  # seconds that a rank that failed waits for the other to fail too


@dataclass
class Result:
    model: str
    layout: str
    passed: bool
    summary: str
    details: str = ""
    compiled: float | None = None

    def __str__(self):
        return f"{'ok  ' if self.passed else 'FAIL'} {self.model:<14} {self.layout:<8} {self.summary}"

    def write(self, folder, index, rank):
        (partial := folder / f"partial.{rank}").write_text(json.dumps(asdict(self)))
        partial.rename(folder / f"result.{index}.{rank}")

    @classmethod
    def read_all(cls, folder, index):
        """From the ranks that have finished this case."""
        return [cls(**json.loads(path.read_text())) for path in sorted(folder.glob(f"result.{index}.*"))]


@lru_cache(maxsize=2)
def reference_for(name, frozen):
    if RANKS == 1:
        if frozen and not MODELS[name].has_batch_norm:
            return reference_for(name, False)
        return Reference(MODELS[name], frozen)
    return pickle.loads(_saved(name, frozen).read_bytes())


def _saved(name, frozen):
    return Path(os.environ["CENSUS_REFERENCES"], f"{name}.{frozen}.pickle")


def save_references(name):
    """Some libraries' losses communicate when they find themselves in a launch, so one process runs eager Paddle."""
    for frozen in (False, True):
        _saved(name, frozen).write_bytes(pickle.dumps(reference_for(name, frozen)))
    return Result(name, REFERENCE, True, "saved")


def engine_for(model, layout):
    layer, optimizer, compute_loss = model.build(layout.frozen)
    start, options = weights_of(layer), {"compute_loss": compute_loss} if compute_loss else {}
    return auto.Engine(layer, optimizer=optimizer, strategy=layout.settings, **options), start


def fused_attention(model, engine):
    run = DryRun(engine._session, engine._runner.batch(model.batches()[0], None), 1, 0, "gpu")
    kernels = Counter(op.kind for op in run.plan(0).graph.ops if has(op, Trait.HOST_STATE))
    reasons = [note.partition("not fused, as ")[2].partition(";")[0] for note in run.notes if "not fused" in note]
    must_fuse = model.kind == "dense language" and model.name not in UNFUSED
    summary = "; ".join([*(f"{count} {kind}" for kind, count in kernels.items()), *reasons])
    return not must_fuse or (bool(kernels) and not reasons), summary or "no attention is compiled"


def check(name, layout_name):
    model, layout = MODELS[name], LAYOUTS[layout_name]
    if layout_name == EAGER:
        errors = [
            reference_for(name, frozen).check(train_eagerly(model, frozen, NUDGE), strict=True)
            for frozen in (False, True)
        ]
        seconds = reference_for(name, False).expected.seconds
        return Result(name, EAGER, True, f"{max(errors):.2f} of the tolerance when nudged; {seconds:.3f} s an update")
    if layout_name == BLOCKS and not blocks.applies_to(model):
        return Result(name, BLOCKS, True, "does not apply")
    engine, start = engine_for(model, layout)
    if layout_name == BLOCKS:
        run = DryRun(engine._session, engine._runner.batch(model.batches()[0], None), 2, 0, None)
        return Result(name, BLOCKS, *blocks.check(model, run.plan(0).graph))
    if layout_name == FLASH:
        return Result(name, FLASH, *fused_attention(model, engine))
    if layout_name == FLOPS:
        share = DryRun(engine._session, engine._runner.batch(model.batches()[0], None), 1, None, None).to_json()[
            "compiled_flops"
        ]
        return Result(name, FLOPS, True, f"{share:.1%} compiled", compiled=share)
    seed()
    losses = [engine.step(batch) for batch in model.batches()]
    found = Outcome(losses, start, engine.state_dict())
    summary = f"{reference_for(name, layout.frozen).check(found):.2f} of the tolerance"
    return Result(name, layout_name, True, "; ".join([summary, *exchanges(engine)]))


def exchanges(engine):
    """Gathering everything would give the right weights too, so say what is sent."""
    mesh, ops = engine._session.axes.mesh, engine._session.plan.graph.ops
    if mesh.ep > 1:
        sent = {op.kind for op in ops if op.mesh_axis == "ep" or op.kind == "batch_gather"}
        assert sent == {"count_rows", "all_to_all"}, f"the ep ranks run {sorted(sent)}"
    if mesh.cp > 1:
        kinds = Counter(op.kind for op in ops if op.mesh_axis == "cp" and op.role == "forward")
        yield ", ".join(f"{count} {kind}" for kind, count in kinds.items())
        notes = (note.partition(" needs the whole sequence") for note in sorted(engine._session._told))
        yield from (f"gathered for {Path(place).name}" for place, found, _ in notes if found)


def attempt(name, layout):
    try:
        return save_references(name) if layout == REFERENCE else check(name, layout)
    except Exception as error:
        line = str(error).strip().partition("\n")[0]
        return Result(name, layout, False, f"{type(error).__name__}: {line}", traceback.format_exc())


def work(folder: Path):
    faulthandler.enable()
    gc.freeze()  # or the collection after each case would scan all of Paddle's modules
    for index, case in enumerate(json.loads((folder / "cases.json").read_text())):
        result = attempt(*case)
        result.write(folder, index, RANK)
        gc.collect()
        # Ranks that did not end alike may be in different collectives, so the next case needs a new job.
        deadline = time.monotonic() + PATIENCE
        while len(results := Result.read_all(folder, index)) < RANKS:
            if not result.passed and time.monotonic() > deadline:
                sys.exit(1)
            time.sleep(0.02)
        if len({each.passed or each.summary for each in results}) > 1:
            sys.exit(1)
