"""Other tools' configs as strategies. Imported only once `formats` has recognised one."""

from collections.abc import Callable

from autostrategy.strategy import formats
from autostrategy.strategy.convert import accelerate, deepspeed, fleetx, neox, paddlenlp, vision
from autostrategy.strategy.convert.conversion import Conversion
from autostrategy.strategy.convert.inheritance import joined
from autostrategy.strategy.section import Section
from autostrategy.strategy.tree import Node, Problems

_CONVERTERS: dict[str, Callable[[Conversion], None]] = {
    formats.DEEPSPEED: deepspeed.convert,
    formats.NEOX: neox.convert,
    formats.FLEETX: fleetx.convert,
    formats.PADDLENLP: paddlenlp.convert,
    formats.PADDLECLAS: vision.classification,
    formats.PADDLEOCR: vision.ocr,
    formats.DETECTION: vision.detection,
    formats.ACCELERATE: accelerate.convert,
}


def translate(name: str, layers: list[Node], schema: type[Section], problems: Problems) -> tuple[Node, list[str]]:
    """A tree of `schema`'s fields, and the notes, for a config in the format `name`, given after its bases."""
    notes: list[str] = []
    config = Conversion(name, joined(name, layers, problems, notes), schema, problems)
    _CONVERTERS[name](config)
    return config.result, notes + config.notes()
