"""What the parts of one run share: its choices, its models and its figures."""

import json
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import bare, sentences
from benchmarks.batching_table.files import model_file
from benchmarks.servers import Example, Server, start_ortserve
from benchmarks.workloads import WORKLOADS, Workload

# Real sentences for MiniLM, as its downloaded file and as PyTorch exports it now.
SENTENCES = ("sentences", "exported")
MODELS = (*WORKLOADS, *SENTENCES)
# The same sentences as text, with an embedding for an answer.
TEXT = "text"
_CHECKED_ROWS = 24


@dataclass(frozen=True)
class Case:
    workload: Workload
    # What the load sends in turn.
    rows: list[dict[str, Any]]
    # All different, with bare onnxruntime's answers.
    examples: list[Example]


@dataclass
class Run:
    models: list[str]
    servers: list[str]
    rounds: int
    seconds: int | None
    device: str
    folder: Path
    results_file: Path
    # One for each round of each measurement.
    records: list[dict[str, Any]] = field(default_factory=list)
    _cases: dict[str, Case] = field(default_factory=dict)
    _started: float = field(default_factory=time.monotonic)

    def seconds_for(self, model: str) -> int:
        return self.seconds or (4 if model in ("minilm", TEXT, *SENTENCES) else 3)

    def case(self, model: str) -> Case:
        if model == TEXT and model not in self._cases:
            self._cases[model] = self._text_case()
        if model not in self._cases:
            workload = WORKLOADS["minilm" if model in SENTENCES else model](self.folder / f"{model}.onnx")
            if model == "exported":
                workload = Workload(model_file("minilm"), workload.row)
            if model in SENTENCES:
                rows = sentences.tokenized()
                checked = rows[:_CHECKED_ROWS]
            else:
                rows = [workload.row]
                checked = [
                    {name: np.roll(array, shift) for name, array in workload.row.items()}
                    for shift in range(_CHECKED_ROWS)
                ]
            examples = list(map(Example, checked, bare.answers(workload, checked)))
            self._cases[model] = Case(workload, rows, examples)
        return self._cases[model]

    def _text_case(self) -> Case:
        tokens, rows = self.case("sentences"), sentences.texts()
        means = [example.outputs["last_hidden_state"].mean(axis=1) for example in tokens.examples]
        examples = [
            Example(row, {"embedding": mean / np.linalg.norm(mean)}) for row, mean in zip(rows, means, strict=False)
        ]
        return Case(Workload(sentences.model_folder(tokens.workload.file, self.folder / TEXT), rows[0]), rows, examples)

    def ortserve(self, models: Mapping[str, Path]) -> Server:
        return start_ortserve(models, Path(tempfile.mkdtemp(dir=self.folder), "store"), self.device)

    def record(self, part: str, **figures: Any) -> None:
        self.records.append({"part": part, **figures})
        self.results_file.write_text(json.dumps(self.records, indent=1))
        shown = (f"{name}={round(value, 2) if isinstance(value, float) else value}" for name, value in figures.items())
        print(f"{time.monotonic() - self._started:5.0f} s", part, *shown, file=sys.stderr)
