"""A stand-in for HCCL: gloo moves the data, but only what HCCL is documented to take."""

import inspect
from contextlib import contextmanager
from functools import wraps
from unittest import mock

import torch
import torch.distributed as dist

SUMMED = {torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32}
MOVED = SUMMED | {torch.uint8, torch.bool, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2}
OPERATIONS = [dist.ReduceOp.SUM, dist.ReduceOp.PRODUCT, dist.ReduceOp.MIN, dist.ReduceOp.MAX]


class HcclLimit(BaseException):
    """Not an ``Exception``, so that nothing under test can catch it."""


def require(condition, message):
    if not condition:
        raise HcclLimit(f"HCCL {message}")


def check_buffer(tensor, may_be_empty=False):
    require(tensor.dtype in MOVED, f"has no type for {tensor.dtype}")
    require(tensor.layout is torch.strided and tensor.is_contiguous(), "needs a contiguous buffer")
    require(may_be_empty or tensor.numel(), "does not say what an empty message does")


def check_all_to_all(output, input, **_):
    """Every member has to join, also one that has nothing to send or to receive."""
    check_buffer(output, may_be_empty=True)
    check_buffer(input, may_be_empty=True)
    require(output.dtype == input.dtype, "needs one dtype on both sides")


def check_reduction(tensor, op=dist.ReduceOp.SUM, **_):
    check_buffer(tensor)
    require(tensor.dtype in SUMMED, f"can't reduce {tensor.dtype}")
    require(op in OPERATIONS, f"has no {op}")


def check_message(tensor, tag=0, **_):
    check_buffer(tensor)
    require(tag == 0, "ignores tags")


def refuse(**_):
    require(False, "has limits for this collective that the stand-in does not know yet")


CHECKS = {
    "all_to_all_single": check_all_to_all,
    "all_reduce": check_reduction,
    **dict.fromkeys(["broadcast", "send", "recv", "isend", "irecv"], check_message),
    **dict.fromkeys(["all_gather", "all_to_all", "gather", "scatter", "reduce", "reduce_scatter"], refuse),
}


def checked(function, check):
    signature = inspect.signature(function)

    @wraps(function)
    def call(*args, **kwargs):
        check(**signature.bind(*args, **kwargs).arguments)
        return function(*args, **kwargs)

    return call


@contextmanager
def hccl_limits():
    """Inside, every group says that its backend is HCCL, and each collective is checked."""
    operation = dist.P2POp
    stand_ins = {name: checked(getattr(dist, name), check) for name, check in CHECKS.items()}
    bare = {stand_ins[name]: getattr(dist, name) for name in ("isend", "irecv")}
    stand_ins["P2POp"] = lambda op, *args, **kwargs: operation(bare[op], *args, **kwargs)
    stand_ins["batch_isend_irecv"] = checked(
        dist.batch_isend_irecv, lambda p2p_op_list: [check_message(op.tensor, op.tag) for op in p2p_op_list]
    )
    with mock.patch.multiple(dist, get_backend_config=lambda group=None: "cpu:hccl", **stand_ins):
        yield
