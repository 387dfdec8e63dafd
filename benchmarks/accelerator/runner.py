"""The cases, and the tables of their results."""

import argparse
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from accelerator import checks
from accelerator.models import (
    NAMES,
    Builder,
    flux_step,
    long_mlp,
    masked_attention,
    narrow_convolutions,
    normalised_convolution,
    spelled_out_attention,
    tiled_wan_decode,
    wan_blocks,
    wan_decode,
    wide_convolutions,
)
from surgery import RankError, RankPool
from surgery._device import accelerator_type
from surgery.local.convolution import ALGORITHMS


class Case(NamedTuple):
    builder: Builder
    #: Joined by "+". With none, it is the untouched model.
    passes: str
    ranks: int = 1
    dtype: torch.dtype | None = None


class Section(NamedTuple):
    title: str
    check: Callable[..., list[str]]
    columns: list[str]
    cases: list[Case]


_ON_RANKS = [
    Case(wan_decode, "patch_conv3d", 2),
    Case(wan_decode, "vae_fast", 2),
    Case(tiled_wan_decode, "patch_conv3d+vae_tile", 4),
    Case(tiled_wan_decode, "vae_tile+place_output", 2),
    Case(wan_decode, "fold_upsample+fold_padding+chunk+fast_conv"),
    Case(spelled_out_attention, "fuse_attention"),
    Case(masked_attention, "lazy_masks"),
    Case(long_mlp, "chunk_tokens"),
    Case(normalised_convolution, "fuse_conv_bn"),
    Case(flux_step, "ulysses", 2),
    Case(flux_step, "ring", 2),
    Case(flux_step, "data_parallel+reduce_gradients", 2),
    Case(wan_blocks, "cfg_parallel", 2),
    Case(wan_blocks, "tensor_parallel", 2),
    Case(wan_blocks, "shard_weights", 2),
    Case(wan_blocks, "pipeline_parallel", 2),
    Case(wan_blocks, "tensor_parallel+ulysses", 4),
]
_SIMULATED = [
    *(Case(wan_decode, passes) for passes in ("", "patch_conv3d", "vae_fast")),
    *(Case(flux_step, passes) for passes in ("", "ulysses", "ring")),
    *(Case(wan_blocks, passes) for passes in ("", "ulysses", "ring", "tensor_parallel")),
]
_ONE_RANK = f"rank {checks.RANK} of {checks.WORLD_SIZE} with simulated peers, in bfloat16"

SECTIONS = {
    "agreement": Section(
        "Small models on real ranks, against the untouched model",
        checks.agreement,
        ["output error", "gradient error"],
        [case._replace(dtype=dtype) for case in _ON_RANKS for dtype in (torch.bfloat16, torch.float32)],
    ),
    "capture": Section(
        f"Graph capture of a warm call: {_ONE_RANK}",
        checks.capture,
        ["captured", "error of the replay"],
        [
            *_SIMULATED,
            Case(wan_decode, "fold_upsample+fold_padding+chunk+fast_conv"),
            Case(spelled_out_attention, "fuse_attention"),
        ],
    ),
    "export": Section(
        "Exported graphs on real ranks, captured with their collectives",
        checks.export,
        ["captured", "error of the replay"],
        [
            Case(wan_decode, "vae_fast", 1, torch.bfloat16),
            Case(wan_decode, "vae_fast", 2, torch.bfloat16),
            Case(flux_step, "ulysses", 2, torch.bfloat16),
            Case(wan_blocks, "tensor_parallel+ring", 4, torch.bfloat16),
        ],
    ),
    "timing": Section(
        f"A warm call: {_ONE_RANK}",
        checks.timing,
        ["host ms", "device ms", "kernels ms", "peak GB", "sent MB"],
        _SIMULATED,
    ),
    "algorithms": Section(
        "Each algorithm of fast_conv: ms (error)",
        checks.algorithms,
        [*ALGORITHMS, "auto", "auto picks"],
        [
            Case(builder, "fast_conv", dtype=dtype)
            for builder in (narrow_convolutions, wide_convolutions)
            for dtype in (torch.bfloat16, torch.float32)
        ],
    ),
}


def main(description: str, argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", choices=["cuda", "npu", "cpu"], help="cpu runs small models throughout")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    given, present = parser.parse_args(argv), accelerator_type()
    if given.device != "cpu" and (present == "cpu" or given.device not in (None, present)):
        parser.error(
            f"torch {torch.__version__} finds no {given.device or 'GPU or NPU'}; --device cpu needs none"
        )
    device = given.device or present
    with RankPool(max(case.ranks for case in _ON_RANKS), device=device, timeout=120) as pool:
        return report(pool, device, [SECTIONS[name] for name in given.only])


def report(pool: RankPool, device: str, sections: Iterable[Section]) -> int:
    """Print each row as it comes, and the tracebacks to stderr at the end. Returns the exit code."""
    start, failures = time.monotonic(), []
    (name,) = pool.run(_device_name, device, world_size=1)
    print(f"{name}, torch {torch.__version__}")
    for section in sections:
        varied = section.cases[0].dtype is not None
        headings = ["model", "passes", *["ranks", "dtype"] * varied, *section.columns, "result"]
        print(f"\n### {section.title}\n")
        _print_row(headings)
        _print_row(["---"] * len(headings))
        for case in section.cases:
            labels = [NAMES[case.builder], case.passes or "untouched"]
            labels += [str(case.ranks), str(case.dtype).removeprefix("torch.")] * varied
            arguments = [case.builder, case.passes.split("+") if case.passes else [], *[case.dtype] * varied]
            try:
                cells = [*pool.run(section.check, *arguments, world_size=case.ranks)[0], "ok"]
            except RankError as error:
                failures.append(f"{section.check.__name__}: {', '.join(labels)}\n{error}")
                cells = [*[""] * len(section.columns), "**FAILED**"]
                if section.check in (checks.capture, checks.export):
                    pool.close()  # a capture that fails can leave the device unusable for its process
            _print_row([*labels, *cells])
    print(f"\n{len(failures)} failed, in {time.monotonic() - start:.0f} s.", flush=True)
    for failure in failures:
        print(f"\n{failure}", file=sys.stderr)
    return int(bool(failures))


def _device_name(device: str) -> str:
    return "CPU (small models)" if device == "cpu" else torch.get_device_module(device).get_device_name()


def _print_row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
