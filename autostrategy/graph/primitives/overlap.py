"""A primitive in two halves, so that other work can go on between them."""

from dataclasses import replace
from functools import cache

from autostrategy.graph.intrinsics import Intrinsic
from autostrategy.graph.ir import Primitive

WAIT = Primitive("wait", Intrinsic.WAIT, view=True, awaits=True)


@cache
def started(primitive: Primitive) -> Primitive:
    """It runs `primitive` on that one's thread. Its result is pending."""
    return replace(
        primitive, kind=f"start_{primitive.kind}", run=Intrinsic.START, vjp=None, background=True, starts=primitive
    )
