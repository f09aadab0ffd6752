"""Sections on precision, fused kernels and measurement."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from autostrategy import limits
from autostrategy.strategy.section import Rules, Section
from autostrategy.strategy.values import Pattern, inert, setting
from autostrategy.utils.sizes import read_bytes

_DTYPES = {"fp16": "float16", "float16": "float16", "bf16": "bfloat16", "bfloat16": "bfloat16"}


def _dtype_name(dtype: Any) -> Any:
    """Accept the short names, and Paddle's and NumPy's dtype objects."""
    name = getattr(dtype, "name", dtype)
    return _DTYPES.get(name.strip().lower().removeprefix("torch."), dtype) if isinstance(name, str) else dtype


DType = Annotated[Literal["float16", "bfloat16"], BeforeValidator(_dtype_name)]


class AmpConfig(Section):
    enable: bool = setting(False, "Train in mixed precision.")
    dtype: DType = setting("float16", "The low-precision type; fp16 and bf16 are accepted too.")
    level: Literal["o1", "o2", "o3"] = setting(
        "o1", "o1 casts by op lists; o2 keeps low-precision weights and float32 masters; o3 has no masters."
    )
    init_loss_scaling: float = setting(32768.0, "The loss scale at the first update.", gt=0)
    incr_every_n_steps: int = setting(1000, "Finite updates in a row after which the scale grows.", ge=1)
    decr_every_n_nan_or_inf: int = setting(2, "Overflows in a row after which the scale shrinks.", ge=1)
    incr_ratio: float = setting(2.0, "Factor by which the scale grows.", ge=1)
    decr_ratio: float = setting(0.8, "Factor by which the scale shrinks.", gt=0, le=1)
    use_dynamic_loss_scaling: bool = setting(True, "Adapt the scale; false holds it at its first value.")
    custom_white_list: list[str] = setting([], "More ops to run in low precision.")
    custom_black_list: list[str] = setting([], "More ops to keep in float32.")
    custom_black_varnames: list[Pattern] = setting([], "Patterns for layers and parameters whose ops stay in float32.")
    use_fp16_guard: bool = setting(False, "With float16, cast only the ops built inside auto.amp_guard().")
    use_bf16_guard: bool = setting(False, "With bfloat16, cast only the ops built inside auto.amp_guard().")
    use_master_grad: bool = setting(False, "Accumulate and reduce gradients in float32.")
    use_promote: bool = setting(True, "Run an op on neither list in the widest type among its inputs.")

    def _rules(self) -> Rules:
        if both := sorted(set(self.custom_white_list) & set(self.custom_black_list)):
            yield "custom_black_list", f"{', '.join(both)} is in custom_white_list too; keep it in one list"


class QATConfig(Section):
    enable: bool = setting(False, "Train with fake-quantized weights and activations.")
    channel_wise_abs_max: bool = setting(True, "One weight scale per output channel, not per tensor.")
    weight_bits: int = setting(8, "Bits in a quantized weight.", ge=2, le=16)
    activation_bits: int = setting(8, "Bits in a quantized activation.", ge=2, le=16)
    not_quant_pattern: list[Pattern] = setting(["skip_quant"], "Patterns for layers to leave unquantized.")
    algo: str | None = inert(None, "a range is the moving average of the largest magnitude")
    onnx_format: bool = inert(True, "the export always quantizes in separate ops")


class FusedPassesConfig(Section):
    enable: bool = setting(False, "Replace groups of ops with fused ones.")
    fused_passes_list: list[str] = setting([], "The only fusions to apply, by name. Empty means all that apply.")


class FusedLinearPromotionConfig(Section):
    enable: bool = setting(False, "Add a row-parallel linear's bias inside the fused matmul, on one rank.")


def _size(size: Any) -> str:
    if problem := limits.INTEGER.problem(read_bytes(size)):
        raise ValueError(f"{problem}; lower it")
    return str(size)


class PlannerConfig(Section):
    memory: Annotated[str, BeforeValidator(_size)] | None = setting(
        None, "The most that a rank's tensors may take, such as 80GiB. Null is nine tenths of a device's memory."
    )
    cluster: str | None = setting(
        None, "The hardware to predict for: a cluster file, a100, h100, or local. Null is this machine."
    )


class TuningConfig(Section):
    enable: bool = setting(False, "Time the planner's best few strategies at the first update, and choose the fastest.")
    profile_start_step: int = setting(
        1, "First timed step of each candidate, counting from 0.", ge=0, limit=limits.TUNING_STEPS
    )
    profile_end_step: int = setting(1, "Last timed step of each candidate.", ge=0, limit=limits.TUNING_STEPS)
    run_after_tuning: bool = setting(True, "Go on to train with the winner; false only reports it.")
    debug: bool = setting(False, "Report each candidate in detail.")

    def _rules(self) -> Rules:
        if self.profile_end_step < self.profile_start_step:
            message = f"comes after profile_end_step ({self.profile_end_step}); raise that to"
            yield "profile_start_step", f"{message} {self.profile_start_step} or more"


class EmaConfig(Section):
    enable: bool = setting(False, "Keep an exponential moving average of the weights.")
    decay: float = setting(
        0.9999, "The share of the average that an update keeps, once any warm-up is over.", ge=0, lt=1
    )
    decay_type: Literal["constant", "mean", "threshold", "normal", "exponential"] = setting(
        "constant",
        "How the average starts: as PaddleClas's, as PaddleSeg's, or in one of PaddleDetection's three ways.",
    )
    exclude: list[Pattern] = setting([], "Patterns of weights and buffers that are not averaged.")


class ProfilerConfig(Section):
    enable: bool = setting(False, "Count and time the fetches, gathers and swaps of sharded parameters.")
    trace_path: str | None = setting(None, "File to receive a Chrome trace of all ranks.")
