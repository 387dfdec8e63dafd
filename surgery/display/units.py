"""Figures to three digits, with decimal prefixes."""

_PREFIXES = ("", "k", "M", "G", "T", "P", "E")


def quantity(value: float, unit: str) -> str:
    rounded, power = float(f"{value:.3g}"), 0
    while rounded >= 1000 and power + 1 < len(_PREFIXES):
        rounded, power = rounded / 1000, power + 1
    return f"{rounded:.3g} {_PREFIXES[power]}{unit}"


def seconds(value: float) -> str:
    rounded = float(f"{value:.3g}")
    if rounded >= 1 or not rounded:
        return f"{rounded:g} s"
    return f"{rounded * 1e3:.3g} ms" if rounded >= 1e-3 else f"{rounded * 1e6:.3g} us"
