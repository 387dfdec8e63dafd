"""The model, the passes and the call that a command is about."""

import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from surgery._tree import replace
from surgery.analysis.call import ModelCall
from surgery.cli import syntax
from surgery.cli.inputs import read_inputs
from surgery.cli.models import load_model
from surgery.demo import InputError
from surgery.registry.base import Pass
from surgery.registry.compose import check_together, resolve


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    passes: list[Pass]
    call: ModelCall


def add_arguments(parser: ArgumentParser) -> None:
    """Those that ``load`` reads, and ``--mesh`` and ``--json``."""
    add = parser.add_argument
    add("model", help="a diffusers or transformers folder or hub name, module:function or file.py:function")
    add("--subfolder", help="the model's folder inside a pipeline, such as vae or transformer")
    add(
        "-p",
        "--passes",
        required=True,
        nargs="+",
        action="extend",
        metavar="PASS",
        help="NAME or NAME:OPTION=VALUE,OPTION=VALUE",
    )
    add(
        "-i",
        "--input",
        "--inputs",
        dest="inputs",
        nargs="+",
        action="extend",
        metavar="[NAME=]INPUT",
        help="a shape such as 1x16x2x8x8 or 1x32:int64, a safetensors file, a number, true, false or none",
    )
    add("--method", default="forward", help="the method to call, such as decode (default: forward)")
    add(
        "--dtype", type=syntax.dtype, help="cast the model and the inputs (default: float32 for a checkpoint)"
    )
    add("--mesh", type=syntax.mesh, help="sizes by axis, such as tile=2,width=2")
    add("--json", action="store_true", help="print the result as JSON")


def load(options: Namespace, *, weights: bool = True) -> Workload:
    """Without ``weights`` the model is built on the meta device, and no checkpoint is read."""
    if options.dtype is not None and not options.dtype.is_floating_point:
        raise InputError(f"--dtype must be a floating-point type, not {options.dtype}")
    with redirect_stdout(sys.stderr):  # a user's code may print, and the result may be JSON
        model, inputs = load_model(options.model, options.subfolder, options.dtype, weights=weights)
        with blaming_the_input():  # only now: the model's module may register passes
            passes = resolve(syntax.passes(",".join(options.passes)))
            check_together(passes)
    if options.inputs:
        floats = (parameter.dtype for parameter in model.parameters() if parameter.is_floating_point())
        with blaming_the_input():
            dtype = options.dtype or next(floats, torch.float32)
            args, kwargs = read_inputs(options.inputs, dtype, for_planning=not weights)
        call = ModelCall(options.method, args, kwargs)
    elif inputs is not None:
        call = ModelCall.of(_cast(inputs, options.dtype), None, options.method)
    else:
        raise InputError("the model needs inputs: give a shape or a file, as in --input 1x16x2x8x8")
    with blaming_the_input():
        call.target(model)
    return Workload(model, passes, call)


@contextmanager
def blaming_the_input() -> Iterator[None]:
    """Inside, the errors with which this package refuses an argument end the command with status 2."""
    try:
        yield
    except (ValueError, TypeError, ImportError, ArgumentTypeError) as error:
        raise InputError(str(error)) from error


def _cast(inputs: Any, dtype: torch.dtype | None) -> Any:
    return replace(Tensor, lambda x: x.to(dtype) if dtype and x.is_floating_point() else x, inputs)
