"""What ``verify`` found, as an object, as text and as HTML."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from surgery.analysis.verification.differences import Difference
from surgery.display import html, text
from surgery.rewrite.summary import Report

_MOST_ROWS = 4
_HEADINGS = ("compared", "error", "tolerance", "rank", "")


@dataclass(frozen=True, repr=False, eq=False)
class Verification:
    """True if the rewritten model gave the original's results on every rank."""

    #: The class and the method that were called.
    subject: str
    world_size: int
    differences: tuple[Difference, ...]
    #: After a mismatch, the path of the first module that differs. The empty path is the model itself.
    culprit: str | None
    #: One rank's report, after the call.
    report: Report
    #: An output's name, and its errors over its last two dims. It is the first to differ, else the first.
    error_map: tuple[str, Tensor] | None

    @property
    def ok(self) -> bool:
        return all(difference.ok for difference in self.differences)

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        """What ``json.dumps`` takes. An infinite error is None."""
        return {
            "ok": self.ok,
            "subject": self.subject,
            "world_size": self.world_size,
            "passes": [entry.name for entry in self.report.passes],
            "culprit": self.culprit,
            "differences": [
                asdict(d) | {"ok": d.ok, "error": d.error if math.isfinite(d.error) else None}
                for d in self.differences
            ],
            "gathers": [
                {"module": path, "operation": operation, "count": count}
                for (path, operation), count in self.report.gathers.most_common()
            ],
        }

    def __repr__(self) -> str:
        table = text.table(_HEADINGS, (cells for _, cells in self._rows()), "<>>>").splitlines()
        lines = [*table, *self._remarks()]
        heading = [f"{'OK' if self.ok else 'MISMATCH'}: {self._title()}", *filter(None, [self._blame()])]
        return "\n".join([*heading, *(f"  {line}" for line in lines)])

    def _repr_html_(self) -> str:
        verdict = html.badge("OK", "good") if self.ok else html.badge("MISMATCH", "bad")
        rows = [
            (name, error if ok else html.badge(error, "bad"), *rest)
            for ok, (name, error, *rest) in self._rows()
        ]
        return html.panel(
            html.tag("b", verdict, " ", self._title()),
            self._blame(),
            html.table(_HEADINGS, rows, "<>>>"),
            *map(html.muted, self._remarks()),
        )

    def _title(self) -> str:
        names = ", ".join(entry.name for entry in self.report.passes)
        return f"{self.subject} with {names} on {text.counted(self.world_size, 'rank')}"

    def _blame(self) -> str | None:
        if self.ok:
            return None
        if self.culprit is None:
            return "No module could be named: the difference did not show while each was watched."
        only_gradients = all(d.ok or d.kind == "gradient" for d in self.differences)
        heading = f"First module that differs{' in the backward pass' * only_gradients}"
        if not self.culprit:
            return f"{heading}: the model itself, outside its submodules"
        classes = (
            name
            for entry in reversed(self.report.passes)
            for path, name in entry.after.items()
            if self.culprit == f"{entry.target}.{path}".strip(".")
        )
        return f"{heading}: {self.culprit}" + next((f" ({name})" for name in classes), "")

    def _rows(self) -> list[tuple[bool, tuple[str, ...]]]:
        """For each kind, the worst that differ. Those that agree are one row, unless they are few outputs."""
        rows = []
        for kind in dict.fromkeys(d.kind for d in self.differences):
            ranked = sorted((d for d in self.differences if d.kind == kind), key=lambda d: -d.error)
            wrong, right = [d for d in ranked if not d.ok], [d for d in ranked if d.ok]
            rows += [_row([d]) for d in wrong[:_MOST_ROWS]]
            rows += [_row(wrong[_MOST_ROWS:], "more ")] if wrong[_MOST_ROWS:] else []
            if kind == "output" and len(right) <= _MOST_ROWS:
                rows += [_row([d]) for d in right]
            elif right:
                rows.append(_row(right, "other " * bool(wrong)))
        return rows

    def _remarks(self) -> list[str]:
        lines = (f"{entry.name}, {line}" for entry in self.report.passes for line in entry.remarks())
        return [*lines, f"fallback gathers: {self.report.gathers.total()}"]


def _row(ranked: list[Difference], adjective: str = "") -> tuple[bool, tuple[str, ...]]:
    worst = ranked[0]
    name = (
        worst.name
        if worst.kind == "output"
        else f"{worst.kind}{' of' * (worst.kind == 'gradient')} {worst.name}"
    )
    if len(ranked) > 1:
        name = f"{len(ranked)} {adjective}{worst.kind}s, at worst"
    status = "ok" if worst.ok else worst.problem or "differs"
    return worst.ok, (name, f"{worst.error:.1e}", f"{worst.tolerance:.1e}", str(worst.rank), status)
