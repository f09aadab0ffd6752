"""Expert parallelism: each ep rank holds some of the experts, and tokens travel to theirs."""

from . import spreading

__all__ = ["spreading"]
