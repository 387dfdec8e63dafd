"""Where the one-device passes take effect."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from surgery._meta import Geometry
from surgery._scopes import setting
from surgery._torch.compiler import IdleInGraph, compiling_the_method
from surgery._torch.subclasses import is_foreign, is_foreign_wrapper
from surgery._tree import map_result
from surgery.comm.group import Group
from surgery.layers.conv import AXIS as WIDTH
from surgery.local.convolution import Chooser, chooser
from surgery.local.tuning import tuned
from surgery.sharding.context import Context
from surgery.sharding.foreign import keeping_class
from surgery.sharding.layout import Layout
from surgery.sharding.region import Boundary, active_group, wants_plain_tensors
from surgery.sharding.spec import Spec
from surgery.sharding.stand_ins import call_with_stand_ins
from surgery.sharding.subclass import DistributedTensor, attach
from surgery.sharding.tensor import distribute

#: The name of the region that these passes open when there is none for the width.
AXIS = "tuning"


@dataclass(frozen=True)
class Tune(IdleInGraph):
    """A method wrapper that changes the tuning of the kernels inside.

    Only the rules know the tuning. So a plain image or video is made a sharded tensor of one rank.
    """

    changes: Mapping[str, Any]
    context: Context
    boundary: Boundary
    chooser: Chooser | None = None

    @compiling_the_method()
    def __call__(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if active_group(WIDTH) is None and active_group(AXIS) is None:
            return self.boundary(partial(self, method), *args, **kwargs)
        x = next((v for v in (*args, *kwargs.values()) if isinstance(v, Tensor)), None)
        with tuned(**self.changes), setting(chooser, self.chooser or chooser.get()):
            if x is None or isinstance(x, DistributedTensor) or wants_plain_tensors() or not _is_image(x):
                return method(*args, **kwargs)
            stand_in = keeping_class(self._stand_in, x) if is_foreign(type(x)) else self._stand_in(x)
            result = call_with_stand_ins(method, args, kwargs, [(x, stand_in)], self.boundary.owner)
        return map_result(lambda tensor: x if tensor is stand_in else tensor, result)

    def _stand_in(self, x: Tensor) -> Tensor:
        layout = Layout.even(Group.alone(), 0, x.size(0))
        if torch.is_grad_enabled():  # autograd could not follow writes through both
            return distribute(x, layout, self.context)
        stand_in = attach(x.detach(), Spec.of(Geometry.of(x), x.device, layout, self.context))
        stand_in.memory.borrowed = True
        return stand_in


def _is_image(x: Tensor) -> bool:
    has_values = type(x) is Tensor or (is_foreign(type(x)) and not is_foreign_wrapper(type(x)))
    return has_values and x.is_floating_point() and x.ndim >= 3 and not x.is_nested and x.numel() > 0
