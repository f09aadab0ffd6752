"""A pass of your own: cap every ReLU, and see what that changes on two ranks."""

from autostrategy import auto

import numpy as np
import paddle
from paddle import nn


@auto.register_pass("cap_relu")
class CapRelu(auto.Pass):
    phase = "numerics"

    def apply(self, graph, context):
        rewriter = context.rewriter(graph)
        for op in rewriter:
            if op.kind == "relu":
                rewriter.replace(op.result, rewriter.call(paddle.clip, op.args[0], 0.0, self.attrs.get("at", 6.0)))
            else:
                rewriter.keep(op)
        return rewriter.finish()


model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
engine = auto.Engine(model, nn.MSELoss(), optimizer, strategy={"passes": ["cap_relu"]})
print(engine.dry_run(np.zeros((16, 4), "float32"), np.zeros((16, 1), "float32"), world_size=2, diff=True))
