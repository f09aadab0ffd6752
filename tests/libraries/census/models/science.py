"""PaddleScience. Its solver passes three tuples (inputs, labels and weights), with a dict for each constraint."""

import types

import numpy as np
import paddle

from census.case import SAMPLES, Model, sized

AXIS = np.linspace(-1, 1, sized(5, 64), dtype="float32")[:, None]


def pinn():
    import ppsci

    return ppsci.arch.MLP(("x", "y"), ("u",), *sized((3, 16), (5, 128)))


def fno():
    import ppsci

    sizes = {
        "in_channels": 3,
        "lifting_channels": sized(16, 256),
        "projection_channels": sized(16, 64),
        "n_layers": sized(2, 4),
    }
    return ppsci.arch.TFNO2dNet(("a",), ("u",), *sized((4, 4, 8), (16, 16, 32)), **sizes)


def deeponet():
    import ppsci

    return ppsci.arch.DeepONet("a", "y", "u", *sized((10, 16, 2, 2, 16, 16), (100, 128, 3, 3, 128, 128)))


def solver_loss(*expressions):
    """The solver's own forward, for constraints that each compare a dict of expressions with their labels."""
    import ppsci
    from ppsci.utils.expression import ExpressionSolver

    solver, total = ExpressionSolver(), ppsci.loss.mtl.Sum()
    # As ppsci.solver.Solver does by default.
    solver.nvtx_flag = False
    paddle.jit.enable_to_static(False)
    constraints = {str(i): types.SimpleNamespace(loss=ppsci.loss.MSELoss("mean")) for i in range(len(expressions))}

    def compute_loss(model, batch):
        inputs, labels, weights = batch
        for columns in inputs:
            for column in columns.values():
                column.stop_gradient = False
        terms, _ = solver.train_forward(expressions, inputs, model, constraints, labels, weights)
        return {"loss": total(terms), **terms}

    return compute_loss


def laplace_loss():
    from ppsci.autodiff import hessian

    return solver_loss({"laplace": lambda out: hessian(out["u"], out["x"]) + hessian(out["u"], out["y"])}, {})


def points(rng):
    """Laplace's equation on the unit square, with more points inside it than on its edge."""
    x, y = rng.random((2, sized(16, 4096), 1), "float32")
    along, side = rng.random((8, 1), "float32"), rng.integers(0, 2, (8, 1)).astype("float32")
    inputs = {"x": x, "y": y}, {"x": along, "y": side}
    return inputs, ({"laplace": np.zeros_like(x)}, {"u": np.cos(along) * np.cosh(side)}), ({}, {})


def fields(rng):
    field = rng.standard_normal((sized(SAMPLES, 16), 3, *sized((8, 8), (64, 64))), "float32")
    return ({"a": field},), ({"u": field.mean(1, keepdims=True).cumsum(-1)},), ({},)


def functions(rng):
    count = sized(SAMPLES, 10000)
    sensors, y = rng.standard_normal((count, sized(10, 100)), "float32"), rng.random((count, 1), "float32")
    return ({"a": sensors, "y": y},), ({"u": sensors.mean(1, keepdims=True) * y},), ({},)


def spinn():
    import ppsci

    return ppsci.arch.SPINN(("x", "y", "z"), ("u",), *sized((4, 2, 16), (32, 4, 64)))


def helmholtz_loss():
    import ppsci

    def compute_loss(model, batch):
        equation.model = model  # it differentiates the model itself, by `jvp`
        (inputs,), labels, weights = batch
        return loss(model, ((inputs | {key: paddle.to_tensor(AXIS) for key in "yz"},), labels, weights))

    equation = ppsci.equation.Helmholtz(3, 1.0, None)
    loss = solver_loss(equation.equations)
    return compute_loss


def axes(rng):
    """The grid is the product of three axes. Only x comes in the batch, so that a sample is a plane of the grid."""
    x = rng.uniform(-1, 1, (sized(SAMPLES, 64), 1)).astype("float32")
    source = np.sin(x)[:, None, None] * np.sin(2 * AXIS)[:, None] * np.sin(AXIS)
    return ({"x": x},), ({"helmholtz": source},), ({},)


MODELS = [
    Model("pinn", "PaddleScience", "science", pinn, points, laplace_loss),
    Model("fno", "PaddleScience", "science", fno, fields, lambda: solver_loss({})),
    Model("deeponet", "PaddleScience", "science", deeponet, functions, lambda: solver_loss({})),
    Model("spinn", "PaddleScience", "science", spinn, axes, helmholtz_loss),
]
