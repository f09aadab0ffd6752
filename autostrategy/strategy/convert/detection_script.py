"""The Paddle code for PaddleDetection's `LearningRate` and `OptimizerBuilder`."""

from autostrategy.strategy.convert import code, schedules, script
from autostrategy.strategy.convert.code import Number
from autostrategy.strategy.convert.conversion import Conversion
from autostrategy.strategy.tree import Node, Problems

_BUILDER = "OptimizerBuilder"
_EPOCH = "steps_per_epoch"


def convert(config: Conversion) -> None:
    formula = _formula(config)
    script.schedule(config, "LearningRate", formula and schedules.of_formula(formula))
    block = f"{_BUILDER}.optimizer"
    kind = str(code.given(config, f"{block}.type", "Momentum"))
    kind = "AdamW" if kind == "AdamWDL" else kind  # its layer-wise decay is among what is left out
    values = script.settings(config, block) | {"grad_clip": _clipping(config)}
    left_out = script.others(config, block, (*script.PADDLE_SETTINGS, "type"))
    if kind != "AdamW":  # which keeps its own weight_decay, and ignores the regularizer
        key = f"{_BUILDER}.regularizer"
        values["weight_decay"] = None
        if code.given(config, key) or not config.peek(key):
            norm, factor = code.given(config, f"{key}.type", "L2"), code.real(config, f"{key}.factor", 1e-4)
            values["weight_decay"] = script.regularizer(kind, norm, factor)
            left_out += ["regularizer"] * (values["weight_decay"] is None)
    script.optimizer(config, _BUILDER, kind, "scheduler", values, left_out)


def _clipping(config: Conversion) -> str | None:
    for name, by in {"clip_grad_by_norm": "GlobalNorm", "clip_grad_by_value": "Value"}.items():
        if limit := code.real(config, f"{_BUILDER}.{name}"):
            return script.clip(config, f"{_BUILDER}.{name}", by, limit)
    return None


def _formula(config: Conversion) -> str | None:
    node, peak = config.peek("LearningRate.schedulers"), code.real(config, "LearningRate.base_lr", 0.01)
    if not node or not isinstance(node.value, list) or not node.value:
        return None
    (kind, decay), *rest = (_entry(config, item) for item in node.value[:2])
    start: Number = 0
    steps: Number = 0
    power: Number = 1
    if rest and code.flag(decay, "use_warmup", True):
        shape, warmup = rest[0]
        if shape == "LinearWarmup":
            factor = code.real(warmup, "start_factor", 1 / 3)
            start = factor and f"{factor} * {peak}"
        elif shape == "ExpWarmup":
            power = code.real(warmup, "power", 2)
        else:
            return None
        steps = code.count(warmup, "steps", 500 if shape == "LinearWarmup" else 1000)
        if (epochs := code.real(warmup, "epochs")) is not None and code.flag(warmup, "epochs_first", True):
            steps = code.times(epochs, _EPOCH)
        steps = steps or 1
    later = _cosine(decay, peak, steps) if kind == "CosineDecay" else kind == "PiecewiseDecay" and _steps(decay, peak)
    return schedules.after_warmup(later, start, peak, steps, power=power) if later else None


def _entry(config: Conversion, item: Node) -> tuple[str, Conversion]:
    """The class of one of `schedulers`, which is its tag or its name, and its settings."""
    settings = Conversion(config.name, item, config.schema, Problems())
    return item.tag.lstrip("!") or str(code.given(settings, "name")), settings


def _cosine(decay: Conversion, peak: Number, warmup: Number) -> str:
    end = code.times(code.count(decay, "max_epochs", 1000), _EPOCH)
    if plateau := code.times(code.count(decay, "last_plateau_epochs", 0), _EPOCH):
        end = f"{end} - {plateau}"
    done = schedules.progress(schedules.since(warmup), code.span(warmup, end))
    ratio = code.real(decay, "min_lr_ratio", 0)
    return f"{peak} * ({schedules.cosine(ratio, 1, done)})" if ratio else schedules.cosine(0, peak, done)


def _steps(decay: Conversion, peak: Number) -> str | None:
    milestones = code.reals(decay, "milestones") if decay.peek("milestones") else [8, 11]
    if not milestones:
        return None
    values, scale = code.reals(decay, "values"), ""
    if not values:
        gamma = code.given(decay, "gamma", 0.1)
        # One gamma is the first factor, and each further one is a tenth of the last.
        tenths = (
            [float(f"{gamma * 0.1**index:.12g}") for index in range(len(milestones))] if code.is_amount(gamma) else []
        )
        values, scale = [1, *(code.reals(decay, "gamma") or tenths)], f"{peak} * "
    if len(values) <= len(milestones):
        return None
    return f"{scale}{values}[sum(step >= epoch * {_EPOCH} for epoch in {milestones})]"
