"""Programs that compute an exported model's quantized layers in int8. They share the export's weights file."""

from autostrategy.compression.int8.onednn import onednn_program
from autostrategy.compression.int8.patterns import Patterns
from autostrategy.compression.int8.qdq import qdq_program

__all__ = ["Patterns", "onednn_program", "qdq_program"]
