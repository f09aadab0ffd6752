"""The user's own copy of each tensor, and the weights that a strategy adds or drops."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle
from paddle.base.framework import EagerParamBase

from autostrategy.backend import host, tensors
from autostrategy.backend.paddle_sharded import refuse_sharded
from autostrategy.backend.state import released
from autostrategy.backend.state.released import Editor
from autostrategy.backend.tensors import Tensor
from autostrategy.errors import ModelError

_PROBES = "autostrategy_hook_probes"


class Weight(ABC):
    """`param` is the object that the user's optimizer knows."""

    needs_twin = False  # an eager optimizer cannot step `param` itself
    can_return = True

    def __init__(self, name: str, param: Any, is_parameter: bool) -> None:
        self.name, self.param, self.is_parameter = name, param, is_parameter
        self.shape: tuple[int, ...] = tuple(param.shape)
        self.dtype = tensors.dtype_name(param.dtype)
        self._followed: int | None = None  # the address of the memory that it was told to share
        self._was_released = False

    @property
    def frozen(self) -> bool:
        return bool(self.param.stop_gradient)

    @property
    def moved(self) -> bool:
        """Whether another engine, or the user, has given it other memory since `follow` or `release`."""
        return (self.is_shared or self._was_released) and self._followed != self._address()

    @property
    def is_shared(self) -> bool:
        return self._followed is not None

    @property
    def is_absent(self) -> bool:
        """Whether it is a parameter whose values are not in this process, or not yet."""
        return self.is_parameter and self._address() is None

    @property
    def is_lost(self) -> bool:
        """Whether it was released, and nothing in this process can give it its values."""
        return False

    def separate(self) -> None:
        """From what the user has detached from it, which would otherwise lose its values with it."""
        return

    def disown(self) -> None:
        """Its memory is the user's, whose values the engine is to take over."""
        self._followed, self._was_released = None, True

    def _address(self) -> int | None:
        return None

    def has_gradient_hooks(self) -> bool:
        return False

    def hooked(self, grad: Tensor) -> Tensor:
        """What its gradient hooks make of its whole gradient."""
        return grad

    @abstractmethod
    def read(self) -> Tensor | None:
        """Its memory, initialized first if that was put off. None if it has none, as an RNN's dropout state."""

    @abstractmethod
    def follow(self, tensor: Tensor) -> None:
        """Share `tensor`'s memory from now on."""

    @abstractmethod
    def release(self, editor: Editor | None = None, copy: Tensor = None) -> None:
        """Free its memory. `editor` makes the in-place writes that it gets meanwhile.

        With a `copy` of its values in any type, it gets memory again when it is used, if it `can_return`.
        """


class EagerWeight(Weight):
    def __init__(self, name: str, param: Any, owners: Sequence[Any] = ()) -> None:
        refuse_sharded(param, name)
        super().__init__(name, param, isinstance(param, EagerParamBase))
        self._owners = owners

    def read(self) -> Tensor | None:
        param = self.param
        if released.stays_released(param):
            raise ModelError(f"{self.name}: {released.RELEASED}")
        released.restore(param)
        if self.is_parameter and 0 in self.shape:
            return tensors.empty(self.shape, self.dtype)
        if not param._is_initialized() and getattr(param, "_init_func", None):
            param.initialize()
        return tensors.alias(param.contiguous()) if param._is_initialized() else None

    def follow(self, tensor: Tensor) -> None:
        released.restore(self.param)
        tensors.share(self.param.get_tensor(), host.bounded(tensor.reshape(self.shape)))
        if self.is_parameter:
            self.param._init_func = None
        self._followed = self._address()

    def separate(self) -> None:
        if released.has_values(self.param):
            tensors.alias(self.param)._share_underline_tensor_to(self.param)

    @property
    def is_lost(self) -> bool:
        return released.stays_released(self.param)

    def _address(self) -> int | None:
        return self.param.data_ptr() if released.has_values(self.param) else None

    def has_gradient_hooks(self) -> bool:
        """Paddle cannot list them, but it numbers a tensor's hooks in order."""
        if self.frozen:
            return False
        number = self.param._register_grad_hook(_unchanged)
        self.param._remove_grad_hook(number)
        probed, probes = getattr(self.param, _PROBES, (None, 0))
        probes = probes if probed == id(self.param) else 0  # a deep copy gets the attribute, but not the hooks
        setattr(self.param, _PROBES, (id(self.param), probes + 1))
        return bool(number > probes)

    def hooked(self, grad: Tensor) -> Tensor:
        """A backward pass that starts at the parameter runs its hooks and nothing else, even once it is released."""
        self.param.clear_gradient(False)
        paddle.autograd.backward([self.param], [tensors.cast(grad, self.dtype)])
        result = self.param.grad.clone()
        self.param.clear_gradient(False)
        return result

    def release(self, editor: Editor | None = None, copy: Tensor = None) -> None:
        self._followed, self._was_released = None, True
        released.release(self.param, self.name, editor, copy)
        for layer in self._owners:
            if released.refuse_call not in layer._forward_pre_hooks.values():
                layer.register_forward_pre_hook(released.refuse_call)


def _unchanged(grad: Tensor) -> Tensor:
    return grad


class OwnedWeight(Weight):
    """A pass's own state, such as a mask. It takes no memory until it is read."""

    def __init__(self, name: str, shape: Sequence[int], dtype: str, initial: Callable[[], np.ndarray]) -> None:
        param = SimpleNamespace(name=name, shape=shape, dtype=tensors.DTYPES[dtype], stop_gradient=False)
        super().__init__(name, param, is_parameter=False)
        self._initial = initial
        self._tensor: Tensor = None

    def read(self) -> Tensor | None:
        if self._tensor is None:
            self._tensor = tensors.from_numpy(np.asarray(self._initial(), self.dtype).reshape(self.shape))
        return self._tensor

    def follow(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def release(self, editor: Editor | None = None, copy: Tensor = None) -> None:
        self._tensor = None


class DroppedWeight(Weight):
    """Stands for a weight that the strategy removes from the model. The user's copy goes when training starts."""

    def __init__(self, original: Weight) -> None:
        super().__init__(original.name, original.param, is_parameter=False)
        self.shape = (0,)
        self._original: Weight | None = original

    @property
    def frozen(self) -> bool:
        return True

    def read(self) -> Tensor | None:
        if self._original is not None and not released.is_released(self.param):
            self._original.read()  # a lazy weight draws its numbers, so that the later ones get their own
        self.release()
        return None

    def follow(self, tensor: Tensor) -> None:
        self.release()

    def release(self, editor: Editor | None = None, copy: Tensor = None) -> None:
        if self._original is not None and self._original.is_parameter:
            self._original.release()
        self._original = None
