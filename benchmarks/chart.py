"""Draws the chart of docs/benchmarks.md from the table on that page."""

import argparse
from collections import defaultdict
from html import escape
from pathlib import Path

TITLES = {
    "int4": "int4",
    "int8": "int8",
    "fp32": "bf16 to fp32",
    "bf16": "bf16",
    "bf16-cold": "bf16, cold cache",
}
WIDTH, LEFT, LONGEST, BAR, GAP, TOP = 720, 130, 400, 16, 14, 42
OURS, THEIRS = "#1f6feb", "#9aa4af"


def _seconds(page: str) -> dict[str, dict[str, float]]:
    figures: dict[str, dict[str, float]] = defaultdict(dict)
    for line in page.splitlines():
        match [cell.strip() for cell in line.split("|")]:
            case ["", scenario, contender, seconds, _, _, _, ""] if scenario in TITLES:
                figures[scenario][contender] = float(seconds.split()[0].replace(",", ""))
    return figures


def _svg(figures: dict[str, dict[str, float]]) -> str:
    scale = LONGEST / max(seconds for each in figures.values() for seconds in each.values())
    title = "Seconds to load and run the first forward pass (shorter is better)"
    shapes, top = [f'<text x="12" y="24" font-weight="bold">{title}</text>'], TOP
    for scenario, contenders in figures.items():
        shapes.append(f'<text x="12" y="{top + BAR + 4}">{TITLES[scenario]}</text>')
        for index, (contender, seconds) in enumerate(contenders.items()):
            width, colour = round(seconds * scale), THEIRS if index else OURS
            shapes += [
                f'<rect x="{LEFT}" y="{top}" width="{width}" height="{BAR - 2}" fill="{colour}"/>',
                f'<text x="{LEFT + width + 6}" y="{top + 11}">{escape(contender)}</text>',
            ]
            top += BAR
        top += GAP
    axis = [
        f'<text x="{LEFT + round(tick * scale)}" y="{top + 2}" text-anchor="middle">{tick}</text>'
        for tick in range(0, int(LONGEST / scale) + 1, max(1, round(LONGEST / scale / 8)))
    ]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{top + 12}" '
            'font-family="sans-serif" font-size="13" fill="#1f2328" role="img">',
            f'<title>{title}</title><rect width="100%" height="100%" fill="white"/>',
            *shapes,
            *axis,
            "</svg>\n",
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", nargs="?", type=Path, default=Path("docs/benchmarks.md"))
    page = parser.parse_args().page
    figures = _seconds(page.read_text("utf-8"))
    if not figures:
        parser.error(f"{page} has no row that benchmarks.load printed for {', '.join(TITLES)}")
    page.with_suffix(".svg").write_text(_svg(figures), "utf-8")


if __name__ == "__main__":
    main()
