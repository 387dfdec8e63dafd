"""How passes, meshes, shapes and values are typed. Each function is an argparse ``type``."""

import re
from argparse import ArgumentTypeError
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch

_MOST_RANKS = 64
_CONSTANTS = {"true": True, "false": False, "none": None, "null": None}
_DTYPES = {"fp64": "float64", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_QUOTES = "\"'"


def rank_count(text: str) -> int:
    if not (text.strip().isdecimal() and 1 <= int(text) <= _MOST_RANKS):
        raise ArgumentTypeError(f"expected a number from 1 to {_MOST_RANKS}, not {text!r}")
    return int(text)


def passes(text: str) -> list[tuple[str, dict[str, Any]]]:
    """``patch_conv3d:dim=height,exclude=[encoder,quant_conv],vae_tile``: options follow their pass."""
    found: list[tuple[str, dict[str, Any]]] = []
    for item in _items(text):
        if named := re.fullmatch(r"([^:=]+)(?::(.*))?", item):
            found.append((named[1].strip().strip(_QUOTES), {}))
            if not (item := named[2] or ""):
                continue
        option, equals, setting = (part.strip() for part in item.partition("="))
        if not (found and equals and option.isidentifier()):
            raise ArgumentTypeError(f"expected NAME or NAME:OPTION=VALUE,OPTION=VALUE, not {text!r}")
        if option in found[-1][1]:
            raise ArgumentTypeError(f"the option {option!r} is given twice in {text!r}")
        found[-1][1][option] = value(setting)
    return found


def mesh(text: str) -> dict[str, int]:
    """``tile=2,width=2``; or as a report prints it, or as a dict."""
    pair = r"""["']?([A-Za-z_]\w*)["']?\s*[=:]\s*(\d+)"""
    sizes = re.findall(pair, text)
    if not sizes or re.sub(pair, "", text).strip("{},;x* ") or len(dict(sizes)) < len(sizes):
        raise ArgumentTypeError(f"expected a size for each axis, as in tile=2,width=2, not {text!r}")
    return {axis: int(size) for axis, size in sizes}


def dtype(text: str) -> torch.dtype:
    name = text.strip().lower().removeprefix("torch.")
    if not isinstance(found := vars(torch).get(_DTYPES.get(name, name)), torch.dtype):
        raise ArgumentTypeError(f"expected a dtype such as float32, bfloat16 or int64, not {text!r}")
    return found


def shape(text: str) -> tuple[int, ...] | None:
    """``1x4x8``, ``1,4,8``, ``(1, 4, 8)`` or ``[8]``. None for anything else."""
    sizes = re.split(r"\s*[,xX*\u00d7]\s*|\s+", text.strip().removeprefix("torch.Size").strip("()[], "))
    return tuple(map(int, sizes)) if all(size.isdecimal() for size in sizes) else None


def value(text: str) -> Any:
    """A number, a truth value, none, a list in brackets, or else the text, which may be in quotes."""
    if text[:1] + text[-1:] in ("[]", "()"):
        return [value(item) for item in _items(text)]
    if len(text) > 1 and text[0] == text[-1] and text[0] in _QUOTES:
        return text[1:-1]
    for number in int, float:
        with suppress(ValueError):
            return number(text)
    return _CONSTANTS.get(text.lower(), text)


def _items(text: str) -> Iterator[str]:
    """The parts between the commas that are outside inner brackets."""
    text = text.strip()
    text = text[1:-1] if text[:1] + text[-1:] in ("[]", "()") else text
    depth = start = 0
    for at, character in enumerate(f"{text},"):
        depth += (character in "[(") - (character in "])")
        if character == "," and not depth:
            if item := text[start:at].strip():
                yield item
            start = at + 1
    if depth:
        raise ArgumentTypeError(f"the brackets in {text!r} don't pair up")
