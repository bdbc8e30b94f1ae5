"""Results as Markdown, a row at a time, ready for the docs."""

from collections.abc import Iterable

# What was measured, its figure, the target in words, and whether that is met.
Row = tuple[str, str, str, bool]


class Table:
    def __init__(self, title: str, *columns: str) -> None:
        self.head = [f"\n### {title}\n", _line(columns), "|---" * len(columns) + "|"]
        self.missed = 0

    def row(self, *cells: str | float) -> None:
        print(*self.head, _line(tuple(map(figure, cells))), sep="\n")
        self.head = []

    def against_targets(self, rows: Iterable[Row]) -> int:
        """Gives the number of targets that were missed. A row may have none."""
        for title, found, target, met in rows:
            self.row(title, found, target and f"{target}: {self.verdict(met=met)}")
        return self.missed

    def verdict(self, *, met: bool) -> str:
        self.missed += not met
        return "met" if met else "**missed**"


def figure(value: str | float) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, int) or abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:.1f}" if abs(value) >= 10 else f"{value:.2f}"


def _line(cells: tuple[str, ...]) -> str:
    return f"| {' | '.join(cells)} |"
