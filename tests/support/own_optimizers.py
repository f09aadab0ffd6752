"""Optimizers that make their own update, and lists of optimizers."""

import paddle


class Muon(paddle.optimizer.Optimizer):
    """Momentum, made orthogonal. No part of a matrix can be updated without the rest."""

    def _create_accumulators(self, block, parameters):
        for param in parameters:
            self._add_accumulator("momentum", param)

    def _append_optimize_op(self, block, param_and_grad):
        param, grad = param_and_grad
        momentum = self._get_accumulator("momentum", param)
        momentum.scale_(0.9).add_(grad)
        x = momentum.reshape([momentum.shape[0], -1]) / (momentum.norm() + 1e-7)
        for _ in range(2):
            x = 1.5 * x - 0.5 * x @ x.t() @ x
        param.subtract_(self.get_lr() * x.reshape(param.shape))


def rmsprop(model):
    clip = paddle.nn.ClipGradByGlobalNorm(0.3)
    return paddle.optimizer.RMSProp(0.01, epsilon=1e-3, momentum=0.5, parameters=model.parameters(), grad_clip=clip)


def muon(model):
    return Muon(0.05, model.parameters())


def three(model):
    """Muon for most matrices, with Lamb for the first and AdamW for the rest. Each has its own rate and clipping."""
    first, *matrices = (param for param in model.parameters() if param.ndim > 1)
    rest = [param for param in model.parameters() if param.ndim == 1]
    schedule, clip = paddle.optimizer.lr.StepDecay(0.02, 1, 0.5), paddle.nn.ClipGradByGlobalNorm(0.05)
    return [
        Muon(0.05, matrices, grad_clip=clip),
        paddle.optimizer.AdamW(schedule, epsilon=1e-3, parameters=rest, grad_clip=clip),
        paddle.optimizer.Lamb(0.01, epsilon=1e-3, parameters=[first]),
    ]


class Together:
    """A list of optimizers in an eager loop."""

    def __init__(self, given):
        self.members = given if isinstance(given, list) else [given]

    def step(self):
        for member in self.members:
            member.step()

    def clear_grad(self, *args, **options):
        for member in self.members:
            member.clear_grad(*args, **options)
