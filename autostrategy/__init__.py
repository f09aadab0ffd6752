"""Train a one-device PaddlePaddle model across a device mesh from a strategy file."""

import contextlib
import warnings

from autostrategy import errors
from autostrategy.launch import launchers, lifetime

__version__ = "0.1.0"

# Paddle says this at import, of a compiler cache that nothing here uses.
warnings.filterwarnings("ignore", message="No ccache found")

# At once, since a script asks Paddle for its rank, and may load data for long, before it makes an engine.
with contextlib.suppress(errors.LaunchError):  # raised again where the rank is needed
    launchers.adopt()
lifetime.follow_launcher()
