"""Reading the graph that Paddle's autograd has recorded."""

import ctypes
import sys
from functools import cache
from typing import Any

import paddle

from autostrategy.backend.tensors import Tensor


@cache
def _leaks() -> bool:
    tensor = paddle.ones([1])
    tensor.stop_gradient = False
    return sys.getrefcount(tensor.grad_fn) > sys.getrefcount(object())


def _node(tensor: Tensor) -> Any:
    """Paddle's `grad_fn` counts one reference too many, which would keep every saved tensor for ever."""
    if (node := tensor.grad_fn) is not None and _leaks():
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(node))
    return node


def address(tensor: Tensor) -> int:
    """Of the node that takes the tensor's gradient."""
    return int(_node(tensor).node_ptr())


def upstream(tensor: Tensor) -> set[int]:
    """The addresses of all nodes that the tensor's gradient would reach."""
    nodes, waiting = {}, [_node(tensor)]
    while waiting:
        if (node := waiting.pop()) is not None and node.node_ptr() not in nodes:
            nodes[node.node_ptr()] = node
            waiting += node.next_functions
    return set(nodes)
