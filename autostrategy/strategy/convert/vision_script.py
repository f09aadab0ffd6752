"""The Paddle code for the `Optimizer` of PaddleClas and PaddleOCR, whose schedules count in epochs."""

from typing import Any

from autostrategy.strategy.convert import code, schedules, script
from autostrategy.strategy.convert.code import Number
from autostrategy.strategy.convert.conversion import Conversion

_LR = "Optimizer.lr"
_SPARED = ("no_weight_decay_name", "one_dim_param_no_weight_decay")
_UNDERSTOOD = (*script.PADDLE_SETTINGS, "name", "lr", "regularizer", "clip_norm", "clip_norm_global", "multi_precision")


def convert(config: Conversion, ocr: bool) -> None:
    if isinstance(code.given(config, "Optimizer"), list):
        config.skip({"Optimizer": "an Engine takes one optimizer; give it a parameter group for each scope"})
        return
    if isinstance(code.given(config, _LR), dict):
        formula = _formula(config, ocr)
        script.schedule(config, _LR, formula and schedules.of_formula(formula))
    kind = str(code.given(config, "Optimizer.name", ""))
    left_out = script.others(config, "Optimizer", _UNDERSTOOD)
    kind = "AdamW" if kind == "AdamWDL" else kind  # its layer-wise decay is among what is left out
    values = script.settings(config, "Optimizer") | {"grad_clip": _clipping(config)}
    if code.given(config, "Optimizer.regularizer"):
        factor = code.real(config, f"Optimizer.regularizer.{'factor' if ocr else 'coeff'}", 0.0)
        values["weight_decay"] = script.regularizer(kind, code.given(config, "Optimizer.regularizer.name"), factor)
        left_out += ["regularizer"] * (values["weight_decay"] is None)
    if kind == "AdamW":
        words, vectors = code.given(config, f"Optimizer.{_SPARED[0]}", ""), code.flag(config, f"Optimizer.{_SPARED[1]}")
        values["apply_decay_param_fun"] = script.decay_except(str(words).split(), vectors)
        left_out = [name for name in left_out if name not in _SPARED]
    rate = "scheduler" if isinstance(code.given(config, _LR), dict) else code.real(config, _LR, "lr", "lr")
    script.optimizer(config, "Optimizer", kind, rate, values, left_out)


def _clipping(config: Conversion) -> str | None:
    for key, by in {"Optimizer.clip_norm": "Norm", "Optimizer.clip_norm_global": "GlobalNorm"}.items():
        if limit := code.real(config, key):
            return script.clip(config, key, by, limit)
    return None


def _formula(config: Conversion, ocr: bool) -> str | None:
    def real(name: str, default: Any) -> Any:
        return code.real(config, f"{_LR}.{name}", default)

    by_epoch = code.flag(config, f"{_LR}.by_epoch")
    now, epoch = ("(step // steps_per_epoch)", 1) if by_epoch else ("step", "steps_per_epoch")
    if code.is_amount(last := code.given(config, f"{_LR}.last_epoch")):  # Paddle begins one past it
        now = f"({now} + {round(last) + 1})"
    name, peak = code.given(config, f"{_LR}.name"), real("learning_rate", "lr")
    warmup = 0 if name in (None, "Constant") and not ocr else code.times(real("warmup_epoch", 0), epoch)
    step = schedules.since(warmup, now)  # the decay begins after the warm-up
    total = code.times(code.count(config, "Global.epoch_num" if ocr else "Global.epochs", "epochs"), epoch)
    # PaddleOCR's decays are as long as the run, so a warm-up cuts off their end.
    done = schedules.progress(step, code.span(0 if ocr else warmup, total))

    def passed(key: str) -> str | None:
        marks, mark = code.reals(config, f"{_LR}.{key}"), "epoch" if by_epoch else f"epoch * {epoch}"
        return f"sum({step} >= {mark} for epoch in {marks})" if marks else None

    later: Number
    if name in (None, "Const", "Constant", "ConstLR"):
        later = peak
    elif name == "Cosine":
        later = schedules.cosine(0 if ocr else real("eta_min", 0), peak, done)
    elif name == "Linear" and not code.flag(config, f"{_LR}.cycle"):
        later = schedules.between(real("end_lr", 0), peak, f"(1 - {done}) ** {real('power', 1)}")
    elif name == "Step":
        size = code.positive(f"int({real('step_size', 'step_size')} * {epoch})")
        later = f"{peak} * {real('gamma', 'gamma')} ** ({step} // {size})"
    elif name == "MultiStepDecay" and passed("milestones"):
        later = f"{peak} * {real('gamma', 0.1)} ** {passed('milestones')}"
    elif name == "Piecewise" and not ocr and real("learning_rate", 0):  # PaddleClas then ignores the values
        later = f"{peak} * 0.1 ** ({step} // ({code.times(30, epoch)}))"
    elif name == "Piecewise" and passed("decay_epochs"):
        values = code.reals(config, f"{_LR}.values") or []
        if len(values) <= len(code.given(config, f"{_LR}.decay_epochs")):
            return None
        peak, later = values[0], f"{values}[{passed('decay_epochs')}]"
    else:
        return None
    return schedules.after_warmup(later, 0 if ocr else real("warmup_start_lr", 0), peak, warmup, now)
