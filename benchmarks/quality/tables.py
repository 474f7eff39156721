"""Figures as Markdown."""

from collections.abc import Iterable, Sequence


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---"] + ["---:"] * (len(header) - 1)
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, rule, *rows))


def percent(value: float) -> str:
    return f"{100 * value:+.1f}%".replace("-", "−") if round(100 * value, 1) else "0.0%"


def number(value: float) -> str:
    return f"{value:#.4g}".replace("-", "−")
