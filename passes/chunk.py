"""``chunk``: run convolutions, with their padding and upsampling, in blocks."""

from dataclasses import dataclass
from typing import Any

from surgery.local.tuning import Budget
from surgery.passes._tuning import TuningPass
from surgery.registry import register_pass

_INT32_MAX = 2**31 - 1
# Smaller blocks would take hours, so such a figure is a mistake, such as megabytes given for bytes.
_LEAST = 4096


@register_pass("chunk")
@dataclass(frozen=True)
class ChunkPass(TuningPass):
    """Bounds the memory that a convolution needs beside its input and its output.

    Args:
        budget: The most bytes that a block's input and output take together. Default: 16 MiB on the
            CPU, and 1 GiB on an accelerator.
        max_elements: The most elements that a convolution, pad or resize reads or writes in one call.
    """

    budget: int | None = None
    max_elements: int = _INT32_MAX

    def __post_init__(self) -> None:
        if self.budget is not None and self.budget < _LEAST:
            raise ValueError(f"chunk's budget is in bytes, and must be at least {_LEAST}, not {self.budget}")
        if not _LEAST <= self.max_elements <= _INT32_MAX:
            raise ValueError(f"max_elements must be from {_LEAST} to 2**31 - 1, not {self.max_elements}")

    def changes(self) -> tuple[dict[str, Any], str]:
        return {"budget": Budget(self.budget, self.max_elements)}, "convolves in blocks"
