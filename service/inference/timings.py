"""Adds up a call's timeline: where its time went, and in which runs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, get_args

from service.scheduling.timeline import Phase, Run, Timeline


class Interval(NamedTuple):
    phase: Phase
    start: float
    end: float


@dataclass(slots=True, frozen=True)
class Timings:
    """Of a call whose reply is ready. Times are by time.perf_counter. Any thread may read it."""

    started: float
    ended: float
    marks: Sequence[tuple[float, Phase]]
    # In the order in which they started.
    runs: Sequence[Run]
    devices: Sequence[str]

    @classmethod
    def of(cls, started: float, ended: float, timeline: Timeline | None, inline_run: Run | None) -> "Timings":
        timeline = timeline or Timeline()
        marks, runs = timeline.marks.copy(), sorted(dict.fromkeys(timeline.runs.copy()), key=lambda run: run.started)
        if inline_run is not None:
            marks += (inline_run.ready, "queue"), (inline_run.ended, "encode")
            runs.append(inline_run)
        return cls(started, ended, marks, runs, timeline.devices or sorted({run.device for run in runs}))

    def intervals(self) -> list[Interval]:
        """They cover its whole time without overlap, so runs that were under way together count once."""
        joined: list[Interval] = []
        runs = iter(self.runs)
        run = next(runs, None)
        for phase, start, end in self._marked():
            parts: list[Interval] = []
            position = start
            while phase == "queue" and run is not None and run.started < end:
                began = max(position, run.started)
                until = max(began, min(end, run.ended))
                parts += Interval("queue", position, began), Interval("run", began, until)
                position = until
                if run.ended > end:
                    break
                run = next(runs, None)
            for part in (*parts, Interval(phase, position, end)):
                if joined and joined[-1].phase == part.phase:
                    joined[-1] = Interval(part.phase, joined[-1].start, part.end)
                elif part.end > part.start:
                    joined.append(part)
        return joined

    def _marked(self) -> Iterator[Interval]:
        first: tuple[float, Phase] = (self.started, "parse")
        for (start, phase), (end, _) in pairwise((first, *self.marks, (math.inf, "encode"))):
            yield Interval(phase, start, min(end, self.ended))

    def milliseconds(self) -> dict[Phase, float]:
        """The time in each phase. That of `queue` includes that of `load`."""
        seconds = dict.fromkeys(get_args(Phase), 0.0)
        for phase, start, end in self.intervals():
            seconds[phase] += end - start
        seconds["queue"] += seconds["load"]
        return {phase: round(1000 * amount, 3) for phase, amount in seconds.items()}

    @property
    def largest_run(self) -> Run | None:
        return max(self.runs, key=lambda run: run.rows, default=None)

    def fields(self) -> dict[str, str | float]:
        """For a log line or a span. What does not apply is left out."""
        fields: dict[str, str | float] = {"device": ",".join(self.devices)} if self.devices else {}
        if (run := self.largest_run) is not None:
            count = sum(each.count for each in self.runs)
            fields |= {"batch_size": run.rows, "batch_requests": run.requests, "runs": count}
        fields["total_ms"] = round(1000 * (self.ended - self.started), 3)
        return fields | {f"{phase}_ms": ms for phase, ms in self.milliseconds().items() if ms or phase != "load"}

    def server_timing(self, version: int) -> str:
        """The value of the header Server-Timing. Its durations add up to the whole."""
        milliseconds, run = self.milliseconds(), self.largest_run
        load = milliseconds.pop("load")
        facts = {
            "load": load and f"{load:.3f} ms",
            "version": version,
            "device": " ".join(self.devices),
            "batch": run and run.rows,
        }
        durations = (f"{phase};dur={ms:.3f}" for phase, ms in milliseconds.items())
        return ", ".join((*durations, *(f'{name};desc="{value}"' for name, value in facts.items() if value)))
