"""The Paddle code for DeepSpeed's `optimizer`, `scheduler` and `gradient_clipping`."""

from typing import Any

from autostrategy.strategy.convert import code, schedules, script
from autostrategy.strategy.convert.conversion import Conversion
from autostrategy.strategy.convert.schedules import between

_UNCOMPRESSED = "Paddle's does not compress gradients"
# Paddle's class for each type, and how it differs. DeepSpeed's Adam decouples weight decay unless told not to.
_OPTIMIZERS = {
    "adam": ("AdamW", ""),
    "fusedadam": ("AdamW", ""),
    "cpu_adam": ("AdamW", ""),
    "cpu_torch_adam": ("Adam", ""),
    "onebitadam": ("AdamW", _UNCOMPRESSED),
    "zerooneadam": ("AdamW", _UNCOMPRESSED),
    "onebitlamb": ("Lamb", _UNCOMPRESSED),
}
_PARAMS = "optimizer.params"
_UNDERSTOOD = ("lr", "betas", "eps", "momentum", "nesterov", "alpha", "weight_decay", "adam_w_mode")


def optimizer(config: Conversion, scheduled: bool, clip: str | None, decay_key: str = "") -> None:
    """`decay_key` is where the format keeps a weight decay outside the block."""
    decay = code.real(config, decay_key, 0.0) if decay_key else 0.0
    values = {
        "epsilon": code.real(config, f"{_PARAMS}.eps"),
        "momentum": code.real(config, f"{_PARAMS}.momentum"),
        "use_nesterov": code.flag(config, f"{_PARAMS}.nesterov") or None,
        "rho": code.real(config, f"{_PARAMS}.alpha"),
        "weight_decay": code.real(config, f"{_PARAMS}.weight_decay", decay, "weight_decay"),
        "grad_clip": clip,
    }
    if code.given(config, f"{_PARAMS}.betas") is not None:
        betas = code.reals(config, f"{_PARAMS}.betas") or []
        usable = len(betas) == 2 and max(betas) < 1
        values["beta1"], values["beta2"] = map(float, betas) if usable else ("beta1", "beta2")
    named = code.given(config, "optimizer")
    written = named if isinstance(named, str) else str(code.given(config, "optimizer.type", "Adam"))
    kind, but = _OPTIMIZERS.get(written.lower(), (written, ""))
    if written.lower() == "adam" and not code.flag(config, f"{_PARAMS}.adam_w_mode", True):
        kind = "Adam"
    if written.lower() == "sgd" and values["momentum"]:
        kind = "Momentum"
    rate = "scheduler" if scheduled else code.real(config, f"{_PARAMS}.lr", 0.001, "lr")
    left_out = script.others(config, _PARAMS, _UNDERSTOOD)
    script.optimizer(config, f"optimizer {decay_key}", kind, rate, values, left_out, but)


def schedule(config: Conversion) -> None:
    formula = _formula(config)
    script.schedule(config, "scheduler", formula and schedules.of_formula(formula))


def clipping(config: Conversion) -> str | None:
    clip = script.clipping(config, "gradient_clipping")
    config.skip({"gradient_clipping": "clipping is the optimizer's"})
    return clip


def _formula(config: Conversion) -> str | None:
    def real(name: str, default: Any = None) -> Any:
        """A value, or where only the script knows it, its name."""
        return code.real(config, f"scheduler.params.{name}", name if default is None else default, name)

    def count(name: str, default: Any = None) -> Any:
        return code.count(config, f"scheduler.params.{name}", name if default is None else default, name)

    kind, rate = code.given(config, "scheduler.type"), code.real(config, f"{_PARAMS}.lr", "lr", "lr")
    warmup, total = count("warmup_num_steps", 1000), count("total_num_steps")
    warmup = f"max(2, {warmup})" if isinstance(warmup, str) else max(2, warmup)  # as DeepSpeed does
    linear = code.given(config, "scheduler.params.warmup_type") == "linear"
    rising, span = f"step / {warmup}" if linear else f"math.log(step + 1, {warmup})", code.span(warmup, total)
    if kind in ("WarmupLR", "WarmupDecayLR"):
        low, high = real("warmup_min_lr", 0), real("warmup_max_lr", rate if kind == "WarmupLR" else 0.001)
        later = "1" if kind == "WarmupLR" else f"max(0, ({total} - step) / {span})"
        return between(low, high, f"({rising} if step < {warmup} else {later})")
    if kind == "WarmupCosineLR":
        first = between(real("warmup_min_ratio", 0), 1, rising)
        later = schedules.cosine(real("cos_min_ratio", 1e-4), 1, schedules.progress(f"(step + 1 - {warmup})", span))
        return f"{rate} * ({first} if step < {warmup} else {later})"
    if kind == "OneCycle" and not real("decay_lr_rate", 0):
        up = code.positive(count("cycle_first_step_size", 2000))
        down = code.positive(count("cycle_second_step_size", up))
        share = f"max(0, min(step / {up}, 1 - (step - {up}) / {down}))"
        return between(real("cycle_min_lr"), real("cycle_max_lr"), share)
    if kind == "LRRangeTest":
        divide = "//" if code.flag(config, "scheduler.params.lr_range_test_staircase") else "/"
        size, growth = code.positive(count("lr_range_test_step_size", 2000)), real("lr_range_test_step_rate", 1)
        return f"{real('lr_range_test_min_lr', 0.001)} * (1 + (step + 1) {divide} {size} * {growth})"
    return None
