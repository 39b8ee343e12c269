#!/usr/bin/env python3
"""Draws the results of `compare.py host` as an SVG chart, on standard output."""

import argparse
import json
from html import escape
from pathlib import Path

from suites.host import SIZES, TARGETS, Comparison, complete, is_peer
from suites.samples import Samples
from suites.tables import size_text

BAR, STEP, GAP = 20, 23, 20
LEFT, TOP, BASE, HEIGHT = 20, 72, 250, 290
PANEL = STEP * len(SIZES) + GAP
WIDTH = 2 * LEFT + PANEL * len(TARGETS) - GAP
SHADES = ["#b5d3ec", "#82b3dc", "#5391c6", "#2f6da6", "#174a7c"]


def text(x: float, y: float, words: str, size: int, anchor: str = "middle") -> str:
    return (
        f'<text x="{x:.0f}" y="{y:.0f}" font-size="{size}" text-anchor="{anchor}">'
        f"{escape(words)}</text>"
    )


def box(x: float, y: float, width: float, height: float, fill: str) -> str:
    return (
        f'<rect x="{x:.0f}" y="{y:.1f}" width="{width:.0f}" height="{height:.1f}" fill="{fill}"/>'
    )


def panel(left: int, operation: str, speedups: list[float], scale: float) -> list[str]:
    shapes = [text(left + (PANEL - GAP) / 2, BASE + 20, operation.replace("_", "-"), 13)]
    for place, (speedup, shade) in enumerate(zip(speedups, SHADES, strict=True)):
        x, top = left + place * STEP, BASE - speedup * scale
        shapes.append(box(x, top, BAR, BASE - top, shade))
        shapes.append(text(x + BAR / 2, top - 4, f"{speedup:.1f}", 11))
    return shapes


def legend() -> list[str]:
    shapes = []
    for place, (size, shade) in enumerate(zip(SIZES, SHADES, strict=True)):
        x = LEFT + place * 76
        shapes += [box(x, 38, 12, 12, shade), text(x + 17, 48, size_text(size), 12, "start")]
    return shapes


def draw(title: str, speedups: dict[str, list[float]]) -> str:
    scale = (BASE - TOP) / max(1, *(max(row) for row in speedups.values()))
    shapes = [box(0, 0, WIDTH, HEIGHT, "#fff"), text(LEFT, 24, title, 14, "start"), *legend()]
    shapes.append(box(LEFT - 4, BASE - scale, WIDTH - 2 * LEFT + 5, 1, "#888"))
    for place, (operation, row) in enumerate(speedups.items()):
        shapes += panel(LEFT + place * PANEL, operation, row, scale)
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" '
        f'viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" fill="#222">'
    )
    return "\n".join([opening, *shapes, "</svg>"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the bench.json of a whole host suite")
    parser.add_argument("--heap", action="store_true", help="muster with muster_alloc's buffers")
    arguments = parser.parse_args()
    path, own = arguments.results, "muster heap" if arguments.heap else "muster"
    samples = Samples()
    try:
        runs = json.loads(path.read_text())["runs"]
        for run in runs:
            samples.add(run["label"], run["records"])
        ranks = runs[0]["records"][0]["ranks"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        parser.error(f"{path} holds no results of compare.py: {error!r}")
    # Labels that end in brackets are of other timings than the headline's.
    peers = [run["label"] for run in runs if is_peer(run["label"]) and run["label"][-1] != ")"]
    speedups = {op: complete(Comparison(samples, op, SIZES).speedups(peers, own)) for op in TARGETS}
    if missing := [operation for operation, row in speedups.items() if not row]:
        parser.error(f"{path} lacks a size or a peer for {', '.join(missing)}")
    title = (
        f"The fastest peer's time over muster's: {ranks} CPU ranks, f32. Above the line is a win."
    )
    print(draw(title, speedups))


if __name__ == "__main__":
    main()
