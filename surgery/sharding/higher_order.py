"""Operators that take functions. ``flex_attention`` is sharded, and the others gather their operands."""

from typing import Any

from surgery._torch import with_torch_function
from surgery._torch.higher_order import tree_flatten, tree_unflatten
from surgery.sharding.attention.flex import flex_attention
from surgery.sharding.fallback import gather_function


def call_higher_order(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if func.__name__ == "flex_attention":
        with with_torch_function():
            if (result := flex_attention(func, *args, **kwargs)) is not None:
                return result
    leaves, structure = tree_flatten((args, kwargs))

    def call(*leaves: Any) -> Any:
        args, kwargs = tree_unflatten(leaves, structure)
        return func(*args, **kwargs)

    call.__name__ = func.__name__
    return gather_function(call, tuple(leaves), {})
