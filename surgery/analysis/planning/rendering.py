"""A forecast as text and as HTML. Both show the same sections."""

from collections.abc import Iterator
from typing import NamedTuple

from surgery.analysis.planning.comparison import Comparison
from surgery.analysis.planning.costs import Candidate, RankCost
from surgery.analysis.planning.hardware import Hardware
from surgery.display import html, text
from surgery.display.units import quantity, seconds

# Heading -> the attribute of RankCost, and its unit.
_FIGURES = {
    "arithmetic": ("flops", "FLOP"),
    "weights": ("weight_bytes", "B"),
    "gradients": ("gradient_bytes", "B"),
    "optimizer state": ("optimizer_bytes", "B"),
    "saved activations": ("saved_activation_bytes", "B"),
    "peak activations": ("peak_activation_bytes", "B"),
    "sent": ("bytes_sent", "B"),
    "messages": ("messages_sent", ""),
}
_OF_TRAINING = ("gradients", "optimizer state", "saved activations")
_HOST_FIGURES = {
    "torch calls": "torch_calls",
    "sharded": "sharded_calls",
    "collectives": "collectives",
    "communicators": "communicators",
}


class _Section(NamedTuple):
    title: str
    headings: list[str]
    rows: list[list[str]]
    #: How many columns, from the left, hold words and not figures.
    words: int = 1

    @property
    def align(self) -> str:
        return ("<" * self.words).ljust(len(self.headings), ">")


def as_text(forecast: Comparison) -> str:
    verdict = [*filter(None, [forecast.advice]), *(f"warning: {line}" for line in forecast.warnings)]
    tables = (f"{s.title}\n{text.table(s.headings, s.rows, s.align)}" for s in _sections(forecast))
    return "\n\n".join(["\n".join([forecast.title, *verdict]), *tables, "\n".join(_footnotes(forecast))])


def as_html(forecast: Comparison) -> str:
    tone: html.Tone = "good" if forecast.best else "bad"
    return html.panel(
        html.tag("b", forecast.title),
        forecast.advice and html.badge(forecast.advice, tone),
        *(html.badge(line, "warning") for line in forecast.warnings),
        *(
            html.details(s.title, html.table(s.headings, s.rows, s.align), expanded=True)
            for s in _sections(forecast)
        ),
        *map(html.muted, _footnotes(forecast)),
    )


def _sections(forecast: Comparison) -> Iterator[_Section]:
    featured = forecast.featured
    candidates = [*(c for c in forecast.candidates if c is not forecast.alone), forecast.alone]
    figures = {
        name: each for name, each in _FIGURES.items() if forecast.is_training or name not in _OF_TRAINING
    }
    if hardware := forecast.hardware:
        device = f"{quantity(hardware.memory, 'B')} at {quantity(hardware.speed, 'FLOP/s')}"
        link = f"{quantity(hardware.bandwidth, 'B/s')} and {seconds(hardware.latency)} a message"
        parts = ["compute", "communication", "host", *["bubble"] * any(c.has_stages for c in candidates)]
        headings = ["mesh", "devices", "memory", "fits", *parts, "time", "speed-up"]
        rows = [_modelled(forecast, candidate, parts) for candidate in candidates]
        yield _Section(f"Modelled, not measured: devices of {device}, links of {link}", headings, rows)

    rows = [_largest(candidate, figures) for candidate in candidates]
    yield _Section("Counted: the most on any simulated rank", ["mesh", "simulated", *figures], rows)
    rows = [[str(c), *(f"{c.most(name):,}" for name in _HOST_FIGURES.values())] for c in candidates]
    yield _Section("Counted: the most on any simulated rank's host", ["mesh", *_HOST_FIGURES], rows)
    if featured.world_size > 1:
        rows = [_counted(rank, figures) for rank in featured.ranks]
        yield _Section(f"Counted: rank by rank on {featured}", ["rank", *figures], rows)
    if featured.has_stages:
        yield _stages(featured, hardware)
    if gathers := featured.gathers:
        rows = [[path, operation, str(count)] for (path, operation), count in gathers.most_common()]
        yield _Section(f"Counted: fallback gathers on {featured}", ["module", "operation", "times"], rows, 2)
    if whole := featured.ranks[0].replicated:
        rows = [[x.name, x.remedy, f"{x.dtype}{list(x.shape)}", quantity(x.nbytes, "B")] for x in whole]
        headings = ["tensor", "remedy", "shape", "size"]
        yield _Section(f"Counted: whole on every rank of {featured}", headings, rows, 3)
    if forecast.refused:
        yield _Section("Refused", ["mesh", "reason"], [list(item) for item in forecast.refused.items()], 2)


def _stages(candidate: Candidate, hardware: Hardware | None) -> _Section:
    rows = [
        [
            str(rank.stage),
            str(rank.rank),
            quantity(rank.peak_bytes, "B"),
            *([seconds(hardware.estimate([rank]).busy_seconds)] if hardware else []),
            f"{rank.bubble:.0%}",
        ]
        for rank in sorted(candidate.ranks, key=lambda rank: rank.stage or 0)
    ]
    headings = ["stage", "rank", "memory", *(["busy", "bubble"] if hardware else ["bubble, by arithmetic"])]
    return _Section(f"Modelled: stage by stage on {candidate}", headings, rows)


def _footnotes(forecast: Comparison) -> list[str]:
    notes = [f"fallback gathers: {forecast.featured.gathers.total()}", *forecast.featured.notes]
    if any(candidate.replicas > 1 for candidate in forecast.candidates):
        notes.append("the inputs are one replica's batch, so meshes are compared in batches a second")
    if hardware := forecast.hardware:
        host = (
            f"{seconds(hardware.call_time)} a torch call and {seconds(hardware.collective_time)} a collective"
        )
        notes.insert(
            0, f"assumed: {host} on the host, {quantity(hardware.communicator_memory, 'B')} a communicator"
        )
    return notes


def _modelled(forecast: Comparison, candidate: Candidate, parts: list[str]) -> list[str]:
    estimate = candidate.estimate
    assert estimate is not None
    times = *(getattr(estimate, f"{part}_seconds") for part in parts), estimate.seconds
    fits, speed_up = "yes" if estimate.fits else "no", f"{forecast.speed_up(candidate):.3g}x"
    memory = quantity(candidate.most("peak_bytes"), "B")
    return [str(candidate), str(candidate.world_size), memory, fits, *map(seconds, times), speed_up]


def _largest(candidate: Candidate, figures: dict[str, tuple[str, str]]) -> list[str]:
    cells = (_figure(candidate.most(name), unit) for name, unit in figures.values())
    return [str(candidate), f"{len(candidate.ranks)} of {candidate.world_size}", *cells]


def _counted(rank: RankCost, figures: dict[str, tuple[str, str]]) -> list[str]:
    return [str(rank.rank), *(_figure(getattr(rank, name), unit) for name, unit in figures.values())]


def _figure(value: int, unit: str) -> str:
    return quantity(value, unit) if unit else f"{value:,}"
