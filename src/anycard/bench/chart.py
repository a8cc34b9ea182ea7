"""A run's figures as an SVG chart."""

import io
from typing import Any

import leather

from anycard.bench.client import printable

WIDTH, HEIGHT = 1100, 720
LONGEST_NAME = 32


def draw(report: dict[str, Any]) -> str:
    levels = report["levels"]
    name = printable(report["model"]).rstrip("/").rpartition("/")[2][:LONGEST_NAME]
    panels = {
        f"{name}: output tokens a second": [level["output_tokens_per_s"] for level in levels],
        "Share of memory bandwidth, %": [
            level["bandwidth_share"] and level["bandwidth_share"] * 100 for level in levels
        ],
        "First token, median ms": [level["first_token_ms"]["median"] for level in levels],
        "Each further token, median ms": [
            level["per_token_ms"] and level["per_token_ms"]["median"] for level in levels
        ],
    }
    grid = leather.Grid()
    for title, values in panels.items():
        streams = (str(level["concurrency"]) for level in levels)
        if bars := [bar for bar in zip(streams, values, strict=True) if bar[1] is not None]:
            chart = leather.Chart(title)
            chart.add_x_axis(name="Streams")
            chart.add_columns(bars, fill_color="#377eb8")
            grid.add_one(chart)
    drawn = io.StringIO()
    grid.to_svg(drawn, WIDTH, HEIGHT)
    return drawn.getvalue()
