"""A script for Paddle 3's distributed interface, with only its import changed.

python examples/dist_model.py
python -m paddle.distributed.launch --nproc_per_node 2 examples/dist_model.py
"""

from autostrategy import dist

import numpy as np
import paddle
from paddle import nn

paddle.seed(0)
points = np.random.default_rng(0).normal(size=(512, 8)).astype("float32")
dataset = paddle.io.TensorDataset([paddle.to_tensor(points), paddle.to_tensor(points.argmax(1))])

mesh = dist.ProcessMesh(np.arange(dist.get_world_size()).reshape(1, -1), dim_names=["dp", "mp"])
model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8))
optimizer = paddle.optimizer.AdamW(0.02, parameters=model.parameters())
plan = {"0": dist.ColWiseParallel(), "2": dist.RowWiseParallel()}
model, optimizer = dist.parallelize(model, optimizer, mesh, {"mp_config": {"parallelize_plan": plan}})

loader = dist.shard_dataloader(paddle.io.DataLoader(dataset, batch_size=64, shuffle=True), mesh, shard_dims="dp")
dist_model = dist.to_static(model, loader, nn.CrossEntropyLoss(), optimizer)
for epoch in range(3):
    losses = [dist_model(inputs, labels) for inputs, labels in loader()]
    if dist.get_rank() == 0:
        print(f"epoch {epoch}: loss {np.mean(losses):.4f}")
