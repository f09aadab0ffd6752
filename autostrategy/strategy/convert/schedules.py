"""Learning-rate schedules as Python. The formulas are expressions in `step`, the number of updates so far."""

from autostrategy.strategy.convert import code
from autostrategy.strategy.convert.code import Number

LR = "paddle.optimizer.lr"


def of_formula(rate: Number) -> str:
    return f"{LR}.LambdaDecay(1.0, lambda step: {rate})"


def warm_then_decay(
    style: str, peak: Number, floor: Number, warmup: Number, total: Number, power: Number = 1
) -> str | None:
    """A linear warm-up from zero, then a decay that ends at step `total`; None for an unknown `style`."""
    span = code.span(warmup, total)
    decay = {
        "cosine": f"{LR}.CosineAnnealingDecay({peak}, {span}, eta_min={floor})",
        "linear": f"{LR}.PolynomialDecay({peak}, {span}, end_lr={floor})",
        "polynomial": f"{LR}.PolynomialDecay({peak}, {span}, end_lr={floor}, power={power})" if power else None,
        "constant": f"{peak}",
        "constant_with_warmup": f"{peak}",
    }.get(style.lower())
    if decay is None:
        return None
    if warmup and peak:  # LinearWarmup refuses a rate that does not rise
        return f"{LR}.LinearWarmup({decay}, {code.positive(warmup)}, 0.0, {peak})"
    return of_formula(peak) if decay == f"{peak}" else decay


def between(low: Number, high: Number, share: str) -> str:
    return f"{low} + ({high} - {low}) * {share}" if low else f"{high} * {share}"


def since(start: Number, step: str = "step") -> str:
    return f"({step} - {start})" if start else step


def progress(step: str, span: Number) -> str:
    """How far `step` is through `span` steps, from 0 to 1."""
    return f"min(1, {step} / {span})"


def cosine(floor: Number, peak: Number, progress: str) -> str:
    return between(floor, peak, f"(1 + math.cos(math.pi * {progress})) / 2")


def after_warmup(
    later: Number, start: Number, peak: Number, steps: Number, step: str = "step", power: Number = 1
) -> str:
    """The formula that rises from `start` to `peak` in `steps`, and is `later` from then on."""
    if not steps:
        return f"{later}"
    share = f"{step} / ({steps})" if " " in str(steps) else f"{step} / {steps}"
    rising = between(start, peak, share if power == 1 else f"({share}) ** {power}")
    return f"{rising} if {step} < {steps} else {later}"
