"""Medians and ranges from a run's records."""

from dataclasses import dataclass
from statistics import median
from typing import Any

LABELS = {
    "ortserve": "ortserve",
    "mosec": "mosec",
    "triton": "Triton (Python backend)",
    "mlserver": "MLServer",
    "fastapi": "FastAPI",
}


@dataclass(frozen=True)
class Figures:
    records: list[dict[str, Any]]

    def __bool__(self) -> bool:
        return bool(self.records)

    def where(self, **wanted: Any) -> "Figures":
        return Figures([record for record in self.records if wanted.items() <= record.items()])

    def by(self, *fields: str) -> dict[str, "Figures"]:
        """Groups in the order of measuring, each named by its values of the fields."""
        groups: dict[str, Figures] = {}
        for record in self.records:
            groups.setdefault(", ".join(str(record[name]) for name in fields), Figures([])).records.append(record)
        return groups

    def values(self, field: str) -> list[float]:
        return [record[field] for record in self.records]

    def median(self, field: str) -> float:
        return median(self.values(field))

    def spread(self, field: str) -> str:
        values = self.values(field)
        return f"{number(median(values))} ({number(min(values))}-{number(max(values))})"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"
