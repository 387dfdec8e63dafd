"""Time and memory against the untouched models and the peers: pip install ".[bench]" && python benchmarks"""

import argparse

import attention
import decode
import host
import long_context
import overheads
import torch
import training
from harness import Options

BENCHMARKS = {
    "decode": decode.speed,
    "one-device": decode.one_device,
    "rewrites": decode.rewrites,
    "memory": decode.memory,
    "tiles": decode.tiles,
    "attention": attention.speed,
    "training": training.step,
    "long-context": long_context.memory,
    "compiled-attention": attention.compiled,
    "compiled-decode": decode.compiled,
    "host": host.overhead,
    "host-exported": host.exported,
    "host-compiled": host.compiled,
    "one-rank": overheads.one_rank,
    "dispatch": overheads.dispatch,
    "scaling": overheads.scaling,
}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {number}")
    return number


def main() -> None:
    parser = argparse.ArgumentParser(prog="python benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--device", choices=["cpu", "cuda", "npu"], default="cpu")
    parser.add_argument("--dtype", choices=DTYPES, default="fp32")
    parser.add_argument("--ranks", type=positive, default=2)
    parser.add_argument("--repeats", type=positive, default=3)
    given = parser.parse_args()
    options = Options(given.device, DTYPES[given.dtype], given.ranks, given.repeats)
    print(f"torch {torch.__version__}, {given.device}, {given.dtype}, one thread for each rank")
    for name in given.only:
        BENCHMARKS[name](options)


if __name__ == "__main__":
    main()
