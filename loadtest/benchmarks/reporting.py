"""Figures as Markdown."""

import statistics
from collections.abc import Sequence


def heading(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def figure(number: float) -> str:
    """Three digits, or all those before the point."""
    return f"{number:,.0f}" if number >= 99.95 else f"{number:#.3g}"


def with_range(rounds: Sequence[float]) -> str:
    return f"{figure(statistics.median(rounds))} ({figure(min(rounds))} to {figure(max(rounds))})"


def ratio(rounds: Sequence[float], others: Sequence[float]) -> float:
    """Taken round by round, since a machine's speed drifts."""
    return statistics.median(one / other for one, other in zip(rounds, others, strict=True))
