"""Running low-precision ops on a device that has no kernels for them."""

from typing import Any

from autostrategy.backend import modes, tensors
from autostrategy.backend.lower import retyping
from autostrategy.compiler.pass_manager import Context, Pass, register_pass
from autostrategy.compiler.rewriter import Rewriter
from autostrategy.graph import Const, Graph, Mesh, Op, Value
from autostrategy.graph.dtypes import LOW_PRECISION
from autostrategy.graph.ir import flatten
from autostrategy.graph.ops import Trait, kinds_with

from .casts import WIDE, cast

# The CPU's few low-precision kernels round after every step where a GPU's sum in float32, so only those are
# used that do no arithmetic.
_COPYING = kinds_with(Trait.COPIES) | {f"{kind}_grad" for kind in kinds_with(Trait.GRADIENT_COPIES)}


@register_pass("emulate_low_precision")
class Emulate(Pass):
    """Each op widens its own operands and rounds its results, so what is saved and sent stays low precision."""

    phase = "schedule"  # after every fusion, those of users too
    sections = ("amp",)
    provides = ("emulation",)

    def enabled(self, mesh: Mesh) -> bool:
        return True  # the model may have low-precision weights of its own

    def apply(self, graph: Graph, context: Context) -> Graph:
        if context.device == "gpu" != modes.device():
            return graph
        lacking = {op for op in graph.ops if _lacks_kernel(op, context.device)}
        # What eager Paddle can run is left to round as it does there.
        if not lacking or not (self.config.enable or any(map(_cannot_run, lacking))):
            return graph
        # Where the CPU's products are fused, what is left is not worth a note.
        is_fused = any(op.primitive and op.primitive.flops and _low_types(op) for op in graph.ops)
        if context.device != "cpu" or not is_fused:
            self._note(lacking, context)
        rewriter = context.rewriter(graph)
        for op in rewriter:
            if op in lacking:
                _widen(rewriter, op)
            else:
                rewriter.keep(op)
        return rewriter.finish()

    def _note(self, lacking: set[Op], context: Context) -> None:
        which = "most ops" if context.device == "cpu" else ", ".join(sorted({op.kind for op in lacking}))
        types = self.config.dtype if self.config.enable else " or ".join(sorted(set().union(*map(_low_types, lacking))))
        context.note(
            f"{'amp: ' * self.config.enable}the {context.device} has no {types} kernels for {which}, so that "
            "arithmetic is emulated in float32 and is no faster; rounding, overflow and the savings in memory and "
            f"traffic are real{', and fused_passes brings kernels of its own' * (context.device == 'cpu')}"
        )


def _low_types(op: Op) -> set[str]:
    return {port.dtype for port in flatten((*op.args, *op.outs)) if port is not None}.intersection(LOW_PRECISION)


def _cannot_run(op: Op) -> bool:
    return not all(tensors.has_kernel(op.kind, dtype) for dtype in _low_types(op))


def _lacks_kernel(op: Op, device: str) -> bool:
    ports = {port.dtype for port in flatten((*op.args, *op.outs)) if port is not None}
    types = ports.intersection(LOW_PRECISION)
    # An op that is told the type of its result cannot be given another.
    if op.primitive or not types or op.kind == "cast" or op.attrs.get("dtype") in LOW_PRECISION:
        return False
    if device == "cpu" and (op.kind.removesuffix("_") not in _COPYING or WIDE in ports):
        return True
    return _cannot_run(op)


def _widen(rewriter: Rewriter, op: Op) -> None:
    wide: dict[Value | Const, Value] = {}

    def operand(arg: Any) -> Any:
        if type(arg) is tuple:
            return tuple(map(operand, arg))
        if isinstance(arg, Value | Const) and arg.dtype in LOW_PRECISION:
            if arg not in wide:
                wide[arg] = cast(rewriter, arg, WIDE)
            return wide[arg]
        return arg

    args = retyping.with_type(operand(op.args), LOW_PRECISION, WIDE)
    widened = rewriter.keep(op, args=args, outs=retyping.with_type(op.outs, LOW_PRECISION, WIDE))
    for result, exact in zip(op.results, widened.results):
        if result is not exact:
            cast(rewriter, exact, result.dtype, into=result)
