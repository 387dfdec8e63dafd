"""Checking each cached plan against a fresh one, which finds whatever a rule reads but the key leaves out."""

from contextlib import contextmanager
from enum import Enum
from functools import cached_property, partial
from operator import attrgetter, itemgetter, methodcaller
from types import FunctionType, MethodType

import torch
from devices import running_on
from torch.utils._python_dispatch import _disable_current_modes

from surgery.comm.group import Group
from surgery.sharding.context import Context
from surgery.sharding.plan import Scalar
from surgery.sharding.signature import replanning
from surgery.sharding.spec import Spec


class StalePlan(BaseException):
    """Not an ``Exception``, so that nothing under test can catch it."""


@contextmanager
def checking_plans():
    """Gives the plans that have been checked."""
    checked = []

    def check(cached, fresh):
        checked.append(cached)
        with _disable_current_modes():
            _compare(cached, fresh, "plan", {})

    with replanning(check):
        yield checked


@contextmanager
def running_with_checked_plans(device):
    with running_on(device), checking_plans():
        yield


def _compare(cached, fresh, path, seen):
    if cached is fresh or (id(cached), id(fresh)) in seen:
        return
    seen[id(cached), id(fresh)] = cached, fresh
    ours, theirs = _parts(cached), _parts(fresh)
    if type(cached) is not type(fresh) or (cached != fresh if ours is None else ours.keys() != theirs.keys()):
        raise StalePlan(f"{path} is {cached!r} in the cache, but {fresh!r} now")
    for name in ours or ():
        _compare(ours[name], theirs[name], f"{path} > {name}", seen)


def _parts(value):
    """What a value is made of, or None if it is compared as a whole."""
    match value:
        case Spec() | Context() | Group() | Enum() | type():
            return None
        case Scalar():  # the kernel gets each call's own
            return {"index": value.index}
        case float():
            return {"digits": repr(value)}
        case torch.Tensor():
            values = None if value.is_meta else value.tolist()
            return {"geometry": (value.shape, value.stride(), value.dtype, value.device), "values": values}
        case FunctionType():
            cells = dict(zip(value.__code__.co_freevars, value.__closure__ or ()))
            return {value.__code__: value.__defaults__} | {name: x.cell_contents for name, x in cells.items()}
        case MethodType():
            return {"function": value.__func__, "self": value.__self__}
        case partial():
            return {"function": value.func, "args": value.args, "keywords": value.keywords}
        case attrgetter() | itemgetter() | methodcaller():
            return {"arguments": value.__reduce__()}
        case list() | tuple():
            return dict(enumerate(value))
        case dict():
            return dict(enumerate(value.items()))
    if not type(value).__module__.startswith("surgery."):
        return None
    return {name: part for name, part in vars(value).items() if not _is_cache(type(value), name)}


def _is_cache(owner, name):
    return name.startswith("_") or isinstance(getattr(owner, name, None), cached_property)
