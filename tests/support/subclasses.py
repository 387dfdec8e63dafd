"""Tensor subclasses of the kinds that other libraries have."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

aten = torch.ops.aten

PRODUCTS = (F.linear, F.conv3d)


class Tagged(Tensor):
    """Torch's own ``__torch_function__`` gives each result this class."""


class Noted(Tensor):
    """Each result takes over the first operand's attributes, and counts the layers it has passed."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        source = next((x for x in tree_leaves((args, kwargs)) if isinstance(x, cls)), None)
        for x in result if isinstance(result, (tuple, list)) else [result]:
            if isinstance(x, cls) and "layers" in vars(source):
                x.__dict__ = vars(source) | {"layers": source.layers + (func in PRODUCTS)}
        return result


class Centred(Tensor):
    """An input that changes what layers compute, in a way that depends on all of its values."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func in PRODUCTS:
            x = args[0].as_subclass(Tensor)
            return func(x - x.mean(), *args[1:], **(kwargs or {})).as_subclass(cls)
        return super().__torch_function__(func, types, args, kwargs)


class Scaled(Tensor):
    """A weight that is stored at half its values."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func in PRODUCTS:
            return func(args[0], 2 * args[1].as_subclass(Tensor), *args[2:], **(kwargs or {}))
        return super().__torch_function__(func, types, args, kwargs)


class Wrapper(Tensor):
    def __new__(cls, inner, *_):
        return Tensor._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), dtype=torch.float32, device=inner.device
        )


class Quantised(Wrapper):
    """An int8 weight that has only operators. It scales its input by the largest value, and clamps it."""

    def __init__(self, inner, scale):
        self.inner, self.scale = inner, scale

    @classmethod
    def of(cls, weight):
        scale = weight.abs().max() / 127
        return cls((weight / scale).round().to(torch.int8), scale)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func in (aten.detach.default, aten.clone.default, aten.t.default):
            return cls(func(args[0].inner), args[0].scale)
        if func in (aten.mm.default, aten.addmm.default, aten.convolution.default):
            at = int(func is aten.addmm.default)
            args = (*args[:at], args[at].clamp(max=0.8 * args[at].abs().amax()), *args[at + 1 :])
        return func(*tree_map_only(cls, lambda x: x.inner * x.scale, args), **(kwargs or {}))


class Int8(Quantised):
    """One that has a function for each layer, and no operators to compute with."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func in PRODUCTS:
            return func(args[0], args[1].inner * args[1].scale, *args[2:], **(kwargs or {}))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        assert func in (aten.detach.default, aten.clone.default), func
        return super().__torch_dispatch__(func, types, args, kwargs)


class Boxed(Wrapper):
    """Wraps each result again."""

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda x: x.inner, (args, kwargs or {}))
        result = func(*args, **kwargs)
        return tree_map(lambda x: cls(x) if getattr(x, "dtype", None) == torch.float32 else x, result)


def converted(x, cls):
    if cls is Boxed:
        return Boxed(x)
    if issubclass(cls, Quantised):
        return cls.of(x)
    x = x.as_subclass(cls)
    x.layers, x.affine = 0, torch.eye(4)
    return x


def convert_weights(model, cls):
    for layer in model.modules():
        if isinstance(layer, (nn.Linear, nn.Conv3d)):
            weight = converted(layer.weight.detach(), cls)
            layer.weight = nn.Parameter(weight, requires_grad=not issubclass(cls, Quantised))
    return model


def values(x):
    return x.inner if type(x) is Boxed else x.as_subclass(Tensor)
