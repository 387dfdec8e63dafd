"""Compare a rewritten model with the original on real ranks, and name the first module that differs."""

import json
import sys
import traceback
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout

from torch import Tensor, nn

from surgery._device import accelerator_type, use_full_precision
from surgery._tree import replace
from surgery.analysis.trial import Refusal
from surgery.analysis.verification.result import Verification
from surgery.analysis.verification.verify import check_tolerance, verify
from surgery.cli import loading, syntax
from surgery.demo import InputError
from surgery.launch.pool import RankError


def add_arguments(parser: ArgumentParser) -> None:
    loading.add_arguments(parser)
    add = parser.add_argument
    add(
        "--ranks",
        "--world-size",
        type=syntax.rank_count,
        help="processes to start (default: those of --mesh, else one a device, or 2)",
    )
    add("--gradients", action="store_true", help="compare the gradients too")
    add("--tolerance", type=float, help="as a share of an output's largest magnitude (default: by dtype)")
    add("--strict", action="store_true", help="fail where an operation would have to gather")


def run(options: Namespace) -> bool:
    with loading.blaming_the_input():
        check_tolerance(options.tolerance)
    workload = loading.load(options)
    try:
        with redirect_stdout(sys.stderr):
            result = _verify(workload, options)
    except Refusal as error:
        raise InputError(str(error)) from error
    except RankError:
        raise
    except Exception as error:  # a single rank is this process
        raise RankError({0: traceback.format_exc()}) from error
    print(json.dumps(result.to_dict(), indent=2) if options.json else result)
    return result.ok


def _verify(workload: loading.Workload, options: Namespace) -> Verification:
    use_full_precision()
    call, device = workload.call, accelerator_type()
    args, kwargs = replace(Tensor, lambda x: x.to(device), (call.args, call.kwargs))
    return verify(
        nn.Module.to(workload.model, device),
        workload.passes,
        args,
        kwargs=kwargs,
        method=call.method,
        world_size=options.ranks,
        mesh=options.mesh,
        gradients=options.gradients,
        tolerance=options.tolerance,
        strict=options.strict,
    )
