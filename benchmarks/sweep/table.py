"""The tables of models in docs/reference/performance.md."""

from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

from cases import Suite
from measuring import MOST_SHARE, RANKS, Result

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "performance.md"
START, END = "<!-- written by benchmarks/sweep -->", "<!-- end -->"
LIBRARIES = ("torch", "diffusers", "transformers", "monai")


def row(name: str, results: Sequence[Result]) -> str:
    return _line(name, *([cell for result in results for cell in _cells(result)] or ["**failed**"]))


def write(suites: Sequence[Suite], results: Sequence[Mapping[str, Sequence[Result]]]) -> None:
    """Replace what lies between the page's two markers."""
    lines = [f"Measured on {RANKS} CPU ranks with {', '.join(f'{n} {version(n)}' for n in LIBRARIES)}."]
    for suite, rows in zip(suites, results):
        columns = [title for name in suite.passes for title in (f"`{name}`: error", "share", "gathers")]
        lines += [
            "",
            f"### {suite.title}",
            "",
            _line("model", *columns),
            _line("---", *["--:"] * len(columns)),
        ]
        lines += [row(name, found) for name, found in rows.items()]
    before, rest = PAGE.read_text().split(START)
    PAGE.write_text("\n".join([before + START, "", *lines, "", END + rest.split(END)[1]]))


def _cells(result: Result) -> Iterator[str]:
    """A figure that misses its limit is bold."""
    for text, misses in [
        (f"{result.error:.1e}" if result.error else "0", result.is_wrong),
        (f"{result.share:.2f}", result.share > MOST_SHARE),
        (f"{result.gathers.total()}", bool(result.gathers)),
    ]:
        yield f"**{text}**" if misses else text


def _line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
