"""The Paddle code for PaddleFleetX's `Optimizer`."""

from autostrategy.strategy.convert import code, schedules, script
from autostrategy.strategy.convert.conversion import Conversion

_LR = "Optimizer.lr"
_EARLY = ("beta1", "beta2", "epsilon")  # once written with adam_ before them
_UNDERSTOOD = (
    *script.PADDLE_SETTINGS,
    *(f"adam_{name}" for name in _EARLY),
    *"name lr grad_clip tensor_fusion multi_precision".split(),
)


def convert(config: Conversion) -> None:
    scheduled = isinstance(code.given(config, _LR), dict)
    if scheduled:
        script.schedule(config, _LR, _schedule(config))
    values = script.settings(config, "Optimizer") | {"grad_clip": _clipping(config)}
    for name in _EARLY:
        if values[name] is None:
            values[name] = code.real(config, f"Optimizer.adam_{name}", below=1)
    kind = str(code.given(config, "Optimizer.name", "AdamW"))
    if kind == "FusedAdamW":
        values["apply_decay_param_fun"] = script.decay_except(["bias", "norm", "b_0"], within="p.name")
    rate = "scheduler" if scheduled else code.real(config, _LR, "lr", "lr")
    left_out = script.others(config, "Optimizer", _UNDERSTOOD)
    script.optimizer(config, "Optimizer", kind.removeprefix("Fused"), rate, values, left_out)


def _clipping(config: Conversion) -> str | None:
    key = "Optimizer.grad_clip"
    if not isinstance(code.given(config, key), dict):
        return script.clip(config, key, "GlobalNorm", code.given(config, key) and code.real(config, key, None, "norm"))
    kind = code.given(config, f"{key}.name")
    if kind == "ClipGradByValue":
        return script.clip(config, key, "Value", code.real(config, f"{key}.max", None, "limit"))
    by = "Norm" if kind == "ClipGradByNorm" else "GlobalNorm"
    return script.clip(config, key, by, code.real(config, f"{key}.clip_norm"))


def _schedule(config: Conversion) -> str | None:
    name = code.given(config, f"{_LR}.name", "CosineAnnealingWithWarmupDecay")
    total = code.count(config, f"{_LR}.decay_steps", code.count(config, f"{_LR}.total_steps", "total_steps"))
    peak = code.real(config, f"{_LR}.max_lr", code.real(config, f"{_LR}.learning_rate", "lr"))
    if name == "LinearDecayWithWarmup":  # its decay counts from step 0, not from the end of the warm-up
        warmup = code.real(config, f"{_LR}.warmup", 0)
        steps = code.times(warmup, 1 if isinstance(code.given(config, f"{_LR}.warmup"), int) else total)
        later = f"{peak} * max(0, 1 - step / {code.positive(total)})"
        return schedules.of_formula(schedules.after_warmup(later, 0, peak, steps))
    if name not in ("CosineAnnealingWithWarmupDecay", "ViTLRScheduler"):
        return None
    style = str(code.given(config, f"{_LR}.decay_type", "cosine"))
    floor = code.real(config, f"{_LR}.linear_end", 1e-5) if style == "linear" else 0.0
    warmup = code.count(config, f"{_LR}.warmup_steps", code.times(code.real(config, f"{_LR}.warmup_rate", 0), total))
    return schedules.warm_then_decay(style, peak, code.real(config, f"{_LR}.min_lr", floor), warmup, total)
