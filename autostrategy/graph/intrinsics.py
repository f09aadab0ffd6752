"""The work that the runtime does for the primitives of `graph.primitives`. `runtime.primitives` has the code."""

from enum import Enum, auto


class Intrinsic(Enum):
    STORE = auto()
    START = auto()
    WAIT = auto()

    GUARD = auto()
    EAGER_REGION = auto()
    EAGER_REGION_GRAD = auto()

    BATCH_SUM = auto()
    BATCH_GATHER = auto()
    POST = auto()
    READ = auto()
    OWN_ROWS = auto()
    SPREAD_ROWS = auto()
    SCALE_GRADIENTS = auto()

    ALL_REDUCE = auto()
    ALL_GATHER = auto()
    REDUCE_SCATTER = auto()
    TAKE_SLICE = auto()
    ON_FIRST_RANK = auto()

    DEAL = auto()
    UNDEAL = auto()
    JOIN = auto()
    SUM_AND_DEAL = auto()
    REDEAL = auto()
    ZERO_PADDING = auto()

    ACCUMULATE = auto()
    ALL_REDUCE_GRADS = auto()
    REDUCE_SCATTER_GRADS = auto()
    GATHER_WEIGHTS = auto()
    SHARE_WEIGHTS = auto()
    BRING_WEIGHTS = auto()
    AVERAGE_BUFFERS = auto()

    RECORD_ROWS = auto()
    GATHER_ROWS = auto()
    GRADIENT_HOOKS = auto()
    GRADIENT_NORMS = auto()
    LAMB_TRUST = auto()
    UPDATE = auto()
    OPTIMIZER_STEP = auto()
    AVERAGE_WEIGHTS = auto()
