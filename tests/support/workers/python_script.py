"""A user's script whose model has Python in it. Its argument names the model."""

import sys

import numpy as np
import paddle.nn.functional as F
from parity import adamw, features
from python_models import MODELS

from autostrategy import auto

model = MODELS[sys.argv[1]]()
auto.Engine(model, F.cross_entropy, adamw(model)).step(*features(7)(np.random.default_rng(0), 8))
