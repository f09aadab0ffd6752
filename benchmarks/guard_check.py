"""What checking a model's guards costs, as a share of the update in the same run.

    python benchmarks/guard_check.py [--updates 20]

It exits with status 1 if the checks take 1% of an update.
"""

import argparse
import sys

import paddle
from batch_check import LIMIT, reported_share, timed, workloads

from autostrategy import auto
from autostrategy.backend.capture.tracer import LayerModel
from autostrategy.compiler.plan_cache import PlanCache
from autostrategy.engine.agreement import Agreement
from autostrategy.runtime.trial import Trial

CHECKS = {
    PlanCache: ["find"],
    LayerModel: ["condition", "follow_assignments"],
    Agreement: ["__init__", "can_run", "held", "idle"],
    Trial: ["__init__"],
}


class Guarded(paddle.nn.Layer):
    """Branches on the batch and on an activation, as the libraries' language models do."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        logits = self.model(ids if (ids >= 0).all() else ids.clip(min=0))
        return logits if paddle.isfinite(logits[:, -1]).all() else paddle.nan_to_num(logits)


def measure(updates):
    spent, worst = [], 0.0
    for cls, names in CHECKS.items():
        for name in names:
            setattr(cls, name, timed(getattr(cls, name), spent))
    _, gpt, *rest = next(workloads())
    for name, model, loss, *batch in (*workloads(), ("GPT with branches", Guarded(gpt), *rest)):
        optimizer = paddle.optimizer.AdamW(1e-4, parameters=model.parameters())
        engine = auto.Engine(model, loss, optimizer, strategy={"fused_passes": {"enable": True}})
        checks, steps = [], []
        for _ in range(updates + 2):
            spent.clear()
            timed(engine.step, steps)(*batch)
            checks.append(sum(spent))
        worst = max(worst, reported_share(name, checks[-updates:], steps[-updates:]))
    return int(worst >= LIMIT)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--updates", type=int, default=20)
    sys.exit(measure(parser.parse_args().updates))
