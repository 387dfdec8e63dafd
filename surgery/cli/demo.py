"""Decode a video on several ranks and in one process, and compare the two."""

from argparse import ArgumentParser, Namespace

from surgery import demo
from surgery.cli.syntax import rank_count


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--model", help="folder or hub name of a diffusers VAE or pipeline (default: Wan, seeded)"
    )
    parser.add_argument("--latents", help="safetensors file with one tensor, or one named 'latents'")
    parser.add_argument("--ranks", type=rank_count, help="processes to start (default: one a device, or 2)")


def run(options: Namespace) -> bool:
    return demo.run(options.model, options.latents, options.ranks)
