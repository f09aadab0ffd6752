"""A static model's weights: variables in the global scope, and the startup program that sets them."""

import gc
from typing import Any

import paddle

from autostrategy.backend import modes, tensors
from autostrategy.backend.state.released import Editor
from autostrategy.backend.state.weights import Weight
from autostrategy.backend.tensors import Tensor
from autostrategy.errors import ModelError


class ScopeWeight(Weight):
    needs_twin = True
    can_return = False  # nothing tells that another program reads it

    def __init__(self, name: str, param: Any, startup: "Startup") -> None:
        super().__init__(name, param, param.get_defining_op().name() == "builtin.parameter")
        self._variable, self._startup = param.name, startup
        self._scope = paddle.static.global_scope()
        startup.weights.append(self)

    @property
    def dense(self) -> Any:
        return self._scope.var(self._variable).get_tensor()

    @property
    def missing(self) -> bool:
        return not self._was_released and not self.dense._is_initialized()

    def read(self) -> Tensor | None:
        if self.missing:
            self._startup.run()
        if self.missing:
            return None
        if tuple(self.dense.shape()) != self.shape and self.is_parameter:
            raise ModelError(
                f"{self._variable} has shape {self.dense.shape()} in the global scope but {list(self.shape)} in "
                "the program; run this program's startup program, or give it a scope of its own"
            )
        return tensors.wrap(self.dense)

    def follow(self, tensor: Tensor) -> None:
        self._was_released = False
        tensors.share(self.dense, tensor.reshape(self.shape))
        self._followed = self._address()

    def _address(self) -> int | None:
        dense = self.dense
        return dense._ptr() if dense._is_initialized() else None

    def release(self, editor: Editor | None = None, copy: Tensor = None) -> None:
        self._was_released, self._followed = True, None
        self.dense._clear()


class Startup:
    """Runs the startup program for the weights that the scope lacks, and leaves the others alone."""

    def __init__(self) -> None:
        self.weights: list[ScopeWeight] = []
        self._program: Any = None
        self._done = False

    def find(self) -> None:
        """Keep hold of the startup program while it is still alive."""
        params = [weight.param for weight in self.weights if weight.is_parameter and weight.missing]
        if not params or self._program is not None:
            return
        # Outside program_guard nothing links a program to its startup program. But op ids count up
        # across programs, and a parameter is read by the op made right after the one that sets it.
        name, made = params[0].name, params[0].get_defining_op().id()
        programs = (item for item in gc.get_objects() if type(item) is paddle.static.Program)
        distances = [
            (abs(made - op.id()), program)
            for program in (paddle.static.default_startup_program(), *programs)
            for op in program.global_block().ops
            if op.name() == "builtin.set_parameter" and op.str_attr("parameter_name") == name
        ]
        self._program = min(distances, key=lambda pair: pair[0], default=(0, None))[1]

    def run(self) -> None:
        if self._done:
            return
        self.find()
        with modes.temporary_scope() as scratch:
            self._run_in(scratch)
        self._done = True

    def _run_in(self, scratch: Any) -> None:
        if self._program is not None:
            with modes.static(), modes.quiet():
                paddle.static.Executor(modes.place()).run(self._program.clone(), scope=scratch)
        for weight in filter(lambda weight: weight.missing, self.weights):
            found = scratch.find_var(weight.param.name)
            if found is not None and found.get_tensor()._is_initialized():
                weight.dense._share_data_with(found.get_tensor())
            elif weight.is_parameter:
                raise ModelError(
                    f"{weight.param.name} is not in the global scope, and no startup program sets it; "
                    "run yours first with paddle.static.Executor().run(startup_program)"
                )
