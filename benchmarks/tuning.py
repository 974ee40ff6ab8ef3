"""The configurations that each peer is tried in, and the file that keeps the winners."""

import json
from pathlib import Path

from benchmarks.run import SENTENCES, TEXT
from benchmarks.servers import Tuning
from service.runtime.cpus import usable_cpus


def candidates(peer: str, model: str, connections: int) -> list[Tuning]:
    cpus, is_small = usable_cpus(), model in ("mlp", "forest")
    if connections == 1:
        tried = [Tuning(), Tuning(threads=cpus)] if is_small else [Tuning(threads=cpus)]
    elif peer == "fastapi":
        tried = [Tuning(workers=cpus), Tuning(pooled=not is_small)]
        tried += [Tuning(threads=cpus)] * (model == TEXT)
    else:
        tried = {
            "dense": [Tuning(64, threads=cpus), Tuning(32, threads=cpus), Tuning(32, workers=cpus)],
            "minilm": [Tuning(16, threads=cpus), Tuning(8, workers=cpus), Tuning(4, workers=cpus)],
            # Unbatched, and padded.
            "sentences": [Tuning(batch, workers=cpus) for batch in (1, 2, 4)],
            # peers/text.py sorts the larger batches by length.
            TEXT: [Tuning(batch, workers=cpus) for batch in (1, 2, 16, 32)],
        }.get("sentences" if model in SENTENCES else model, [Tuning(64), Tuning(32), Tuning(32, workers=cpus)])
    return list(dict.fromkeys(tried))


class Winners:
    def __init__(self, file: Path, reuse: bool) -> None:
        self._file, self._reuse = file, reuse
        self._saved = json.loads(file.read_text()) if file.exists() else {}

    def worth_trying(self, peer: str, model: str, connections: int) -> list[Tuning]:
        saved = self._saved.get(f"{peer} {model} {connections}")
        return [Tuning(**saved)] if saved and self._reuse else candidates(peer, model, connections)

    def save(self, peer: str, model: str, connections: int, tuning: Tuning) -> None:
        self._saved[f"{peer} {model} {connections}"] = tuning._asdict()
        self._file.write_text(json.dumps(self._saved, indent=1))
