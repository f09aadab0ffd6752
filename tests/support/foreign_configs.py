"""Sample configs of other tools, and a script that follows their notes."""

import math
import re

from paths import FIXTURES

SAMPLES = FIXTURES / "foreign"


def each_value_replaced(config, other):
    for key, value in config.items() if isinstance(config, dict) else enumerate(config):
        for inner in (other, *(each_value_replaced(value, other) if isinstance(value, dict | list) else ())):
            changed = config.copy()
            changed[key] = inner
            yield changed


def script_from(strategy, **values):
    """Run the lines that the notes suggest, with only what each note asks for, and return what they define."""
    import paddle

    script = {"paddle": paddle, "model": paddle.nn.Linear(2, 2)}
    for name in ("scheduler", "grad_clip", "optimizer"):
        for note in strategy.notes:
            if line := re.search(
                rf"; (import math)?(?: and )?(?:define ([\w, ]+))?(?:, then )?(?:write|pass it): ({name} ?=.*)", note
            ):
                names = {"paddle": paddle, "model": script["model"]} | ({"math": math} if line[1] else {})
                for variable in line[2].split(", ") if line[2] else ():
                    usual = 10 if re.search("step|epoch", variable) else 0.5
                    names[variable] = script.get(variable) or values.get(variable, usual)
                exec(line[3], names)
                script[name] = names[name]
    return script
