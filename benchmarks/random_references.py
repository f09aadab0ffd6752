"""Plain eager Paddle, with the exceptions to the promise written out as the manual states them."""

import math
import re
from contextlib import contextmanager
from functools import partial

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from random_draws import LINEARS, divisions


class NoReference(Exception):
    """Plain Paddle cannot train this model either."""


@contextmanager
def _plain_paddle():
    try:
        yield
    except ValueError as error:  # as for an LSTM with one frozen weight
        raise NoReference(str(error)) from error


def micro_batches(samples, strategy):
    """For each dp rank that has samples, the rows of each of its micro-batches."""
    ranks, merges, steps = divisions(strategy)
    return [
        [rows for merged in np.array_split(share, merges) for rows in np.array_split(merged, steps) if rows.size]
        for share in np.array_split(np.arange(samples), ranks)
        if share.size
    ]


def _quantized(x, bits, axis=None):
    """Symmetric levels. The gradient passes straight through."""
    values, half = x.numpy(), 2 ** (bits - 1)
    step = np.abs(values).max(axis, keepdims=True) / half
    levels = np.clip(np.round(values / np.where(step > 0, step, 1)), -half, half - 1)
    return paddle.to_tensor((levels * step).astype("float32")) + (x - x.detach())


class Eager:
    def __init__(self, model, optimizer, draw):
        self.model, self.optimizer, self.updates = model, optimizer, 0
        self.by_share = draw.is_by_share
        self.techniques, self.pruned = draw.numerics.get("compression_training", {}), {}
        for path, layer in model.named_sublayers() if self.techniques else ():
            if re.search(LINEARS[0], path):
                layer.forward = partial(self._compressed, path, layer)

    def _started(self, name):
        """The technique's parameters, once its offset has passed."""
        technique = self.techniques.get(name)
        if technique and self.updates >= technique["shared_parameters"]["schedule_offset"]:
            return technique["different_groups"]["group"]["params"]
        return None

    def _mask(self, path, layer):
        """Ranked by magnitude, once."""
        if path not in self.pruned and (params := self._started("sparse_pruning")):
            sizes = np.abs(layer.weight.numpy())
            least = np.sort(sizes, None)[-math.ceil(params["dense_ratio"] * sizes.size)]
            self.pruned[path] = (sizes >= least).astype("float32")
        return self.pruned.get(path)

    def _compressed(self, path, layer, x):
        weight, mask = layer.weight, self._mask(path, layer)
        if params := self._started("activation_quantization"):
            x = _quantized(x, params["bits"], -1)
        if params := self._started("weight_quantization"):
            weight = _quantized(weight, params["target_bits"])
        return F.linear(x, weight if mask is None else weight * paddle.to_tensor(mask), layer.bias)

    def _outputs(self, inputs, rows=slice(None)):
        with _plain_paddle():
            return paddle.utils.flatten(self.model(*(paddle.to_tensor(array[rows]) for array in inputs)))

    def _outputs_by_share(self, inputs, strategy):
        """Batch norm sees one micro-batch at a time. Each rank's running statistics then count by its samples."""
        norms = [layer for layer in self.model.sublayers() if isinstance(layer, nn.BatchNorm1D | nn.BatchNorm2D)]
        statistics = [tensor for layer in norms for tensor in (layer._mean, layer._variance)]
        starts = [tensor.numpy() for tensor in statistics]
        means, outputs, samples = [np.zeros(start.shape) for start in starts], [], len(inputs[0])
        for share in micro_batches(samples, strategy):
            outputs += [self._outputs(inputs, rows) for rows in share]
            for tensor, start, mean in zip(statistics, starts, means):
                mean += tensor.numpy().astype("float64") * sum(map(len, share)) / samples
                tensor.set_value(start)
        for tensor, mean in zip(statistics, means):
            tensor.set_value(mean.astype("float32"))
        return [paddle.concat(parts) for parts in zip(*outputs)]

    def step(self, inputs, labels, strategy):
        outputs = self._outputs_by_share(inputs, strategy) if self.by_share else self._outputs(inputs)
        loss = self.model.loss(*outputs, *map(paddle.to_tensor, labels))
        with _plain_paddle():
            loss.backward()
        self.optimizer.step()
        self.optimizer.clear_grad(set_to_zero=False)
        self.updates += 1
        return loss.item()

    def infer(self, action, inputs, labels):
        modes = [(layer, layer.training) for layer in self.model.sublayers(include_self=True)]
        self.model.eval()
        outputs = self._outputs(inputs)
        self.model.train()
        for layer, training in modes:
            layer.training = training
        if action == "evaluate":
            return [self.model.loss(*outputs, *map(paddle.to_tensor, labels)).item()]
        return [output.numpy() for output in outputs]

    def state_dict(self):
        weights = {key: value.numpy() for key, value in self.model.state_dict().items()}
        return weights | {f"{path}.weight": weights[f"{path}.weight"] * mask for path, mask in self.pruned.items()}
