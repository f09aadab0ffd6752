"""A user's script whose ranks draw different weights and batches. Its arguments choose layers and faults."""

import sys

import numpy as np
import paddle
from paddle import nn

from autostrategy import auto


class DropReduction(auto.Pass):
    phase = "fuse"

    def apply(self, graph, context):
        return graph.replace(ops=tuple(op for op in graph.ops if op.kind != "all_reduce_grads"))


class Harmless(auto.Pass):
    def apply(self, graph, context):
        return graph


class Scale(auto.Pass):
    """Scales the gradients of the weights whose names start with `of`."""

    phase = "memory"

    def apply(self, graph, context):
        rewriter = context.rewriter(graph)
        for op in rewriter:
            if "into" in op.attrs and op.attrs["into"].startswith(self.attrs["of"]):
                op = op.replace(args=(rewriter.call(paddle.scale, op.args[0], self.attrs["by"]),))
            rewriter.keep(op)
        return rewriter.finish()


class DropUpdate(auto.Pass):
    phase = "fuse"

    def apply(self, graph, context):
        return graph.replace(ops=tuple(op for op in graph.ops if op.attrs.get("optimizer") != "adamw"))


class Noise(nn.Layer):
    def forward(self, x):
        return x + paddle.randn([8])


class CalledDropout(nn.Layer):
    def forward(self, x):
        return nn.functional.dropout(x, 0.5)


class Named(nn.Layer):
    def forward(self, x):
        return {"logits": x, "aux": x.square().mean()}


def named_losses(outputs, labels):
    return {"aux": outputs["aux"], "loss": nn.functional.cross_entropy(outputs["logits"], labels)}


words = sys.argv[1:]
if "unseeded" not in words:
    paddle.seed(paddle.distributed.get_rank())
    np.random.seed(paddle.distributed.get_rank())
if "registered" in words:
    auto.register_pass("drop_reduction")(DropReduction)
    auto.register_pass("harmless")(Harmless)
faults = {"doubled": Scale(of="", by=2.0), "slightly": Scale(of="0.bias", by=1.001), "stuck": DropUpdate()}
passes = [fault for word, fault in faults.items() if word in words]
if "static" in words or "static-layer" in words:
    paddle.enable_static()
extras = {"norm": lambda: nn.BatchNorm1D(8), "dropout": nn.Dropout, "called": CalledDropout, "noise": Noise}
middle = [make() for word, make in extras.items() if word in words]
model = nn.Sequential(nn.Linear(6, 8), *middle, nn.Tanh(), nn.Linear(8, 3))
if "classes" in words:  # so unlikely that Paddle's softmax rounds many of them away
    model = nn.Linear(6, 50257, bias_attr=nn.initializer.Assign([0.0] + [-17.0] * 50256))
if "dicts" in words:
    model.append(Named())
rate = paddle.optimizer.lr.ExponentialDecay(0.01, 0.5)
optimizer = paddle.optimizer.AdamW(rate, parameters=model.parameters(), grad_clip=nn.ClipGradByGlobalNorm(0.01))
x, y = np.random.randn(12, 6).astype("float32"), np.random.randint(0, 1 if "classes" in words else 3, (12, 1))
if "static" in words:
    rows = 6 if "fixed" in words else -1
    inputs, labels = paddle.static.data("x", [rows, 6]), paddle.static.data("y", [rows, 1], "int64")
    loss = nn.functional.cross_entropy(model(inputs), labels)
    auto.parallelize(loss, optimizer, passes=passes).run({"x": x, "y": y})
else:
    loss = named_losses if "dicts" in words else nn.CrossEntropyLoss()
    auto.Engine(model, loss, optimizer, passes=passes).step(x, y)
