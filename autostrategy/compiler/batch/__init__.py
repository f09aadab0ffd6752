"""The batch as a sharded dimension: from the one-device graph to that of a micro-batch."""
