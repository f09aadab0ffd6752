"""Lowering a run of Paddle's ops to a PIR program, and running it on eager tensors without copies."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakValueDictionary

import paddle
from paddle.base import core
from paddle.base.libpaddle import pir

from autostrategy.backend import accelerator, forks, modes, tensors
from autostrategy.backend.lower.open_sizes import with_inputs, with_operands
from autostrategy.backend.lower.templates import cloned_input, emit, emit_as_is
from autostrategy.backend.tensors import Tensor
from autostrategy.graph import Meta, Op, Value
from autostrategy.graph.binding import hinted
from autostrategy.graph.ir import flatten, map_args
from autostrategy.graph.symbols import Binding

forks.keep_inherited_objects()


def _metas(ops: Sequence[Op]) -> list[Meta]:
    return list(dict.fromkeys(arg for op in ops for arg in flatten(op.args) if isinstance(arg, Meta)))


def lower(
    ops: Sequence[Op],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    shapes: Sequence[Value] = (),
    to_run: bool = False,
) -> Any:
    """A program that reads "in0", "in1", ... from its scope and leaves "out0", "out1", ... there.

    The inputs among `shapes` hold no elements. One that is only printed keeps the fused ops of another device.
    """
    program, ops = paddle.static.Program(), with_operands(ops)
    with modes.building(program):
        sources: dict[Value | Meta, Any] = {
            v: cloned_input(f"in{index}", Meta(v.shape, v.dtype) if v in shapes else v)
            for index, v in enumerate(inputs)
        }
        sources.update({meta: cloned_input(f"shape{index}", meta) for index, meta in enumerate(_metas(ops))})
        for source in sources.values():
            source.persistable = True
        for op in ops:
            sources.update(zip(op.results, (emit if to_run else emit_as_is)(op, sources.__getitem__)[1]))
        for index, value in enumerate(outputs):
            _keep(sources[value])
            pir.append_shadow_output(program, sources[value], f"out{index}", program.global_block().num_ops())
    return program


def _keep(source: Any) -> None:
    """Have a value outlast its program. A list's item is made with its list, an in-place result with its operand."""
    source.persistable = True
    maker = source.get_defining_op()
    if maker.name() == "builtin.split":
        maker.operand_source(0).persistable = True
    elif maker.name().endswith("_") and (operand := pir.get_op_inplace_info(maker).get(source.index())) is not None:
        maker.operand_source(operand).persistable = True


def _tensors_of(scope: Any) -> list[Any]:
    """Every tensor that outlasts a run, the ones that Paddle names itself too, but for the shape-only operands."""
    found = []
    for name in scope.local_var_names():
        if not name.startswith("shape"):
            with suppress(ValueError):  # a list, whose items have names of their own
                found.append(scope.find_var(name).get_tensor())
    return found


def _result(dense: Any, like: Value) -> Tensor:
    if dense._is_initialized():
        return tensors.wrap(dense)
    return tensors.empty(shape, like.dtype) if 0 in (shape := dense.shape()) and -1 not in shape else None


class Executable:
    def __init__(self, ops: Sequence[Op], inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        ops, fed = with_inputs(ops)
        inputs = [*inputs, *fed]
        shapes = [value for value, each in fed.items() if each.is_shape]
        self._program = lower(*hinted((ops, inputs, list(outputs), shapes)), to_run=True)
        self._scope = modes.scope_for(self)
        self._inputs = [self._scope.var(f"in{index}").get_tensor() for index in range(len(inputs))]
        self._fed = list(zip(fed.values(), self._inputs[len(inputs) - len(fed) :]))
        self._outputs: list[Any] = []
        self._persistable = self._inputs
        self._types = list(outputs)
        for index, meta in enumerate(_metas(ops)):
            dense = self._scope.var(f"shape{index}").get_tensor()
            tensors.share(dense, tensors.empty([1], meta.dtype))
            dense._set_dims(list(meta.shape))
        self._executor: Any = None

    def __call__(self, inputs: Sequence[Tensor], binding: Binding | None = None) -> list[Tensor]:
        """Without a `binding`, symbolic sizes have their hints."""
        try:
            for fed, dense in self._fed:
                fed.fill(dense, binding := binding or Binding())
            for dense, tensor in zip(self._inputs, inputs):
                if tensor is not None:
                    dense._share_data_with(tensor.get_tensor())
            if self._executor is None:
                self._first_run()
            else:
                self._executor.run([], False)
            # Some results, such as batch norm's scratch space, are left empty by some kernels.
            return [_result(dense, value) for dense, value in zip(self._outputs, self._types)]
        finally:
            # The next run would write into whatever memory the scope kept, and a result may be a view of it.
            for dense in self._persistable:
                dense._clear()

    def _first_run(self) -> None:
        place = core.Place()
        place.set_place(modes.place())
        plan = core.Plan([core.Job("default")], {"default": self._program})
        # Left to itself the executor reorders ops, which hoists recomputed ones and saves no memory.
        in_order = modes.flags(
            enable_pir_in_executor=True,
            enable_pir_in_executor_trace_run=True,
            new_executor_sequential_run=True,
        )
        with in_order, modes.quiet():
            executor = core.StandaloneExecutor(place, plan, self._scope)
            self._outputs = [self._scope.find_var(f"out{index}").get_tensor() for index in range(len(self._types))]
            self._persistable = _tensors_of(self._scope)
            executor.run([], False)
        self._executor = executor


_executables: "WeakValueDictionary[Any, Executable]" = WeakValueDictionary()


def executable(ops: Sequence[Op], inputs: Sequence[Value], outputs: Sequence[Value]) -> Executable:
    """Equal runs of ops, as in repeated blocks, share one program."""
    numbers: dict[Value, int] = {}

    def number(value: Value) -> tuple[int, tuple[int, ...], str, bool]:
        return numbers.setdefault(value, len(numbers)), value.shape, value.dtype, value.on_host

    key = (
        str(modes.place()),
        map_args(inputs, number),
        tuple((op.impl, map_args((*op.args, op.seed), number), map_args(op.outs, number)) for op in ops),
        map_args(outputs, number),
    )
    found = _executables.get(key)
    if found is None:
        found = _executables[key] = Executable(ops, inputs, outputs)
    return found


def _generator() -> Any:
    return core.default_cpu_generator() if modes.device() == "cpu" else accelerator.generator()


def initial_seed() -> int:
    """What `paddle.seed` was last given."""
    return int(_generator().initial_seed())


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Random ops draw from `seed`, and the user's own stream of numbers goes on untouched afterwards."""
    generator = _generator()
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)
