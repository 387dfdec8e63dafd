"""Text for terminals."""

from collections.abc import Iterable, Sequence


def table(headings: Sequence[object], rows: Iterable[Sequence[object]], align: str = "") -> str:
    """Aligned columns. ``align`` has a ``<`` or a ``>`` for each. The default is left."""
    lines = [[str(cell) for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    formats = [f"{mark}{width}" for mark, width in zip(align.ljust(len(widths), "<"), widths)]
    return "\n".join("  ".join(map(format, line, formats)).rstrip() for line in lines)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
