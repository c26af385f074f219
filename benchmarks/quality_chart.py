"""Draws the chart of KL against size from the tables of docs/benchmarks.md."""

import argparse
import math
from html import escape
from pathlib import Path

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 720, 620, 60, 60, 40, 44
SIZES, DIVERGENCES = range(90, 161, 10), (0.003, 0.01, 0.03, 0.1, 0.3, 1)
OURS, THEIRS = "#1f6feb", "#9aa4af"
PEERS = ("llama.cpp", "llm-compressor")
LINE = 12


def _points(page: str) -> list[tuple[str, float, float]]:
    """The rows of the table under the heading Quality."""
    section = page.partition("\n## Quality")[2].partition("\n## ")[0]
    rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in section.splitlines())
    return [(row[0], float(row[1]), float(row[2])) for row in rows if row and row[1].isdecimal()]


def _x(size: float) -> int:
    return round(LEFT + (size - SIZES[0]) / (SIZES[-1] - SIZES[0]) * (WIDTH - LEFT - RIGHT))


def _y(divergence: float) -> int:
    share = math.log(divergence / DIVERGENCES[0]) / math.log(DIVERGENCES[-1] / DIVERGENCES[0])
    return round(HEIGHT - BOTTOM - share * (HEIGHT - TOP - BOTTOM))


def _svg(points: list[tuple[str, float, float]]) -> str:
    title = "KL divergence against size in MiB, for SmolLM2-135M (lower is better)"
    shapes = [f'<text x="12" y="22" font-weight="bold">{title}</text>']
    for tick in DIVERGENCES:
        shapes += [
            f'<path d="M{LEFT} {_y(tick)}H{WIDTH - RIGHT}" stroke="#e1e4e8"/>',
            f'<text x="{LEFT - 8}" y="{_y(tick) + 4}" text-anchor="end">{tick}</text>',
        ]
    shapes += [
        f'<text x="{_x(s)}" y="{HEIGHT - 20}" text-anchor="middle">{s}</text>' for s in SIZES
    ]
    label = 0
    for name, size, divergence in sorted(points, key=lambda point: -point[2]):
        x, y, colour = _x(size), _y(divergence), THEIRS if name.startswith(PEERS) else OURS
        label = max(y + 4, label + LINE)
        shapes += [
            f'<circle cx="{x}" cy="{y}" r="4" fill="{colour}"/>',
            f'<path d="M{x} {y}L{x + 28} {label - 4}" stroke="{colour}"/>',
            f'<text x="{x + 30}" y="{label}">{escape(name)}</text>',
        ]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" '
            'font-family="sans-serif" font-size="12" fill="#1f2328" role="img">',
            f'<title>{title}</title><rect width="100%" height="100%" fill="white"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", nargs="?", type=Path, default=Path("docs/benchmarks.md"))
    page = parser.parse_args().page
    page.with_name("quality.svg").write_text(_svg(_points(page.read_text("utf-8"))), "utf-8")


if __name__ == "__main__":
    main()
