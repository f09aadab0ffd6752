"""The speed benchmark's worker for stock Paddle and for autostrategy. The mode is "stock" or a strategy as JSON."""

import json

import paddle
from speed_turns import Turns
from speed_workloads import workload

from autostrategy import auto
from autostrategy.utils import blas


def train_stock(turns, model, loss, optimizer):
    paddle.distributed.init_parallel_env()
    model = paddle.DataParallel(model)

    def step(x, y):
        value = loss(model(paddle.to_tensor(x)), paddle.to_tensor(y))
        value.backward()
        optimizer.step()
        optimizer.clear_grad()
        return value.item()

    turns.serve(step, paddle.distributed.get_rank(), paddle.distributed.get_world_size())


def main():
    blas.tune()  # the row for Paddle as shipped switches this off
    turns = Turns()
    chosen = workload(turns.recipe["workload"])
    model, weights = chosen.build(), turns.weights()
    for name, tensor in model.state_dict().items():
        tensor.set_value(weights[name])
    parts = model, chosen.loss(), chosen.optimizer(model)
    if turns.mode == "stock":
        train_stock(turns, *parts)
    else:
        turns.serve(auto.Engine(*parts, strategy=json.loads(turns.mode)).step)


if __name__ == "__main__":
    main()
