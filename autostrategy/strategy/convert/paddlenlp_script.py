"""The Paddle code for the optimizer, the schedule and the clipping that a Trainer's arguments describe."""

from autostrategy.strategy.convert import code, schedules, script
from autostrategy.strategy.convert.code import Number
from autostrategy.strategy.convert.conversion import Conversion

_OPTIMIZER = "optim learning_rate weight_decay adam_beta1 adam_beta2 adam_epsilon"
_SCHEDULE = (
    "lr_scheduler_type lr_scheduler learning_rate min_learning_rate min_lr lr_end power num_cycles decay_function "
    "warmup_steps warmup_ratio decay_steps"
)
_PER_LAYER = ("layerwise_lr_decay_bound", "moe_gate_lr_ratio", "vit_lr_ratio")
# The same update as AdamW's, in other code.
_ADAMW = ("adamw_custom", "adamw_hf", "adamw_torch", "adamw_torch_fused")


def convert(config: Conversion) -> None:
    peak = code.real(config, "learning_rate", 5e-5, "lr")
    script.schedule(config, _SCHEDULE, _schedule(config, peak))
    kind = str(code.given(config, "optim", "adamw"))
    decay = code.real(config, "weight_decay", 0.0)
    values = {
        "beta1": code.real(config, "adam_beta1", below=1),
        "beta2": code.real(config, "adam_beta2", below=1),
        "epsilon": code.real(config, "adam_epsilon"),
        "weight_decay": decay,
        "apply_decay_param_fun": script.decay_except(["bias", "norm"]) if decay else None,
        "grad_clip": script.clipping(config, "max_grad_norm", default=1.0),
    }
    rate = "scheduler" if any(map(config.node, _SCHEDULE.split())) else peak
    left_out = [key for key in _PER_LAYER if code.given(config, key, 1) != 1]
    script.optimizer(config, _OPTIMIZER, "AdamW" if kind in _ADAMW else kind, rate, values, left_out)


def _schedule(config: Conversion, peak: Number) -> str | None:
    total = _steps(config, "max_steps") or "total_steps"
    warmup = _steps(config, "warmup_steps") or code.times(code.real(config, "warmup_ratio", 0), total)
    floor = code.real(config, "min_learning_rate", code.real(config, "min_lr", 0.0))
    # ERNIE's pre-training has its own key.
    style = str(code.given(config, "lr_scheduler", code.given(config, "lr_scheduler_type", "linear"))).lower()
    if style.partition(":")[0] == "wsd":
        return _warmup_stable_decay(config, style.partition(":")[2], peak, floor, warmup, total)
    total = _steps(config, "decay_steps") or total
    if style == "cosine" and code.real(config, "num_cycles", 0.5) != 0.5:
        return None
    if style == "linear":  # only the pre-training scripts' own schedule has a floor
        floor = code.real(config, "min_learning_rate", 0.0)
    if style == "polynomial":
        floor = code.real(config, "lr_end", 1e-7)
    warmup = 0 if style == "constant" else warmup
    return schedules.warm_then_decay(style, peak, floor, warmup, total, code.real(config, "power", 1.0))


def _steps(config: Conversion, key: str) -> Number:
    """A number of steps, where -1 leaves it unset."""
    return 0 if code.given(config, key) == -1 else code.count(config, key, 0)


def _warmup_stable_decay(
    config: Conversion, stable: str, peak: Number, floor: Number, warmup: Number, total: Number
) -> str | None:
    if stable and not (stable.isascii() and stable.isdigit() and len(stable) < 15):
        return None
    until = int(stable) if stable else code.times(0.9, total)
    done = schedules.progress(schedules.since(until), code.span(until, total))
    shares = {"half_life": f"(0.05 ** {done} - 0.05) / 0.95", "1-sqrt": f"(1 - {done} ** 0.5)"}
    share = shares.get(str(code.given(config, "decay_function", "half_life")))
    if share is None:
        return None
    later = f"{peak} if step < {until} else {schedules.between(floor, peak, share)}"
    return schedules.of_formula(schedules.after_warmup(later, 0, peak, warmup))
