"""Train under whatever launcher started this, and compare with plain Paddle on the whole batch."""

import copy

import numpy as np
import paddle
from paddle import nn

from autostrategy import auto
from autostrategy.comm import world

paddle.seed(0)
model = nn.Linear(4, 3)
plain = copy.deepcopy(model)
inputs, targets = paddle.randn([6, 4]), paddle.randn([6, 3])
engine = auto.Engine(model, nn.MSELoss(), paddle.optimizer.SGD(0.1, parameters=model.parameters()))
engine.step(inputs, targets)

nn.MSELoss()(plain(inputs), targets).backward()
paddle.optimizer.SGD(0.1, parameters=plain.parameters()).step()
np.testing.assert_allclose(engine.state_dict()["weight"], plain.weight.numpy(), atol=1e-6)

paddle.distributed.init_parallel_env()
total = paddle.to_tensor(paddle.distributed.get_rank() + 1)
paddle.distributed.all_reduce(total)
print(f"rank {world().rank} of {world().size}, sent {world().sent_bytes > 0}, total {int(total)}\n", end="")
