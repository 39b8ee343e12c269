"""Printing figures beside their targets."""

from collections.abc import Sequence

UNITS = ["B", "KiB", "MiB", "GiB"]


def size_text(size: int) -> str:
    unit = max(unit for unit in range(len(UNITS)) if size % 1024**unit == 0) if size else 0
    return f"{size // 1024**unit} {UNITS[unit]}"


def number(value: float | None, suffix: str = "") -> str:
    if value is None:
        return "-"
    return f"{value:,.{0 if value >= 1000 else 1 if value >= 100 else 2}f}{suffix}"


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator is not None and denominator else None


def print_heading(text: str) -> None:
    print(f"\n== {text}", flush=True)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print()
    for first, *rest in rows:
        print(first.ljust(widths[0]), *map(str.rjust, rest, widths[1:]), sep="  ")


def print_target(what: str, value: float | None, bound: str, target: float, unit: str) -> None:
    """`bound` is "at least" or "at most"."""
    if value is None:
        verdict = "not measured"
    else:
        verdict = (
            "met" if (value >= target if bound == "at least" else value <= target) else "MISSED"
        )
    print(f"  {what}: {number(value, unit)} (target: {bound} {target:g}{unit}) {verdict}")
