"""The command line."""

import argparse
import sys
from collections.abc import Sequence

from surgery import demo
from surgery.comm.launch import RankError

_MOST_RANKS = 64


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 0 on success, 1 if the run failed or its result was wrong, and 2 for bad input."""
    parser = argparse.ArgumentParser(prog="surgery")
    commands = parser.add_subparsers(dest="command", required=True)
    command = commands.add_parser("demo", help=demo.__doc__, description=demo.__doc__)
    command.add_argument(
        "--model", help="folder or hub name of a diffusers VAE or pipeline (default: Wan, seeded)"
    )
    command.add_argument("--latents", help="safetensors file with one tensor, or one named 'latents'")
    command.add_argument("--ranks", type=_rank_count, help="processes to start (default: one a device, or 2)")
    options = parser.parse_args(argv)
    try:
        return 0 if demo.run(options.model, options.latents, options.ranks) else 1
    except (demo.InputError, RankError) as error:
        print(f"surgery {options.command}: {error}", file=sys.stderr)
        return 2 if isinstance(error, demo.InputError) else 1


def _rank_count(text: str) -> int:
    if not (text.strip().isdecimal() and 1 <= int(text) <= _MOST_RANKS):
        raise argparse.ArgumentTypeError(f"expected a number from 1 to {_MOST_RANKS}, not {text!r}")
    return int(text)
