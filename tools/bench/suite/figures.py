"""What a benchmark reports."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    """One measurement. `least` and `most` are the project's targets for it."""

    name: str
    value: float
    unit: str
    least: float | None = None
    most: float | None = None

    @property
    def missed(self) -> bool:
        too_low = self.least is not None and self.value < self.least
        return too_low or (self.most is not None and self.value > self.most)

    def __str__(self) -> str:
        digits = 0 if self.value >= 1000 else 1 if self.value >= 20 else 2
        line = f"  {self.name:<58}{self.value:>9.{digits}f} {self.unit:<8}"
        if self.least is not None:
            line += f"target: at least {self.least:g}"
        if self.most is not None:
            line += f"target: at most {self.most:g}"
        return line + "  MISSED" if self.missed else line.rstrip()


def times(seconds: dict[str, float]) -> list[Figure]:
    return [Figure(name, value * 1e3, "ms") for name, value in seconds.items()]
