"""A run's figures as Markdown tables."""

from collections.abc import Callable, Iterable, Sequence

from benchmarks import overload
from benchmarks.figures import LABELS, Figures, number
from benchmarks.run import SENTENCES

_WORK = "Model, connections"
_TEXT_WAYS = {
    "ortserve": "ortserve",
    "mosec": "mosec, with tokenizers and onnxruntime",
    "fastapi": "sentence-transformers behind FastAPI",
    "token arrays": "ortserve, from token ids to embeddings",
    "inputs": "ortserve, from token ids to each token's state",
}


def print_tables(figures: Figures) -> None:
    loads = figures.where(part="load")
    _rates(loads)
    _by_server("p50 / p99, ms", loads, lambda of: f"{number(of.median('p50_ms'))} / {number(of.median('p99_ms'))}")
    _by_server("Memory after the load, MiB", loads, lambda of: number(of.median("mib")))
    _by_server("The peers' fastest configurations", figures.where(part="winner"), _configuration)
    _shares_of_bare(figures)
    _per_token(figures)
    _text(figures.where(part="text"))
    _spreads(
        "The MLP at one connection, beside heavy work",
        figures.where(part="neighbour").by("heavy"),
        {"p50_ms": "p50, ms", "p99_ms": "p99, ms", "heavy_ms": "One batch or image, ms", "heavy_rate": "Heavy calls/s"},
    )
    scaled = figures.where(part="scale").by("work")
    _spreads("Requests a second at scale", scaled, {"scaled": "With many", "usual": "With few"})
    starts = {LABELS[name]: rounds for name, rounds in figures.where(part="start").by("server").items()}
    _spreads("Start to the first MLP answer", starts, {"seconds": "Seconds", "mib": "MiB"})
    protocols = figures.where(part="protocol").by("work").items()
    rows = [[work, of.spread("rate"), f"{of.median('rate') / of.median('usual'):.0%}"] for work, of in protocols]
    _table("The MLP at 64 connections", ["Protocol", "Requests a second", "Share of /predict's"], rows)
    _rollout(figures.where(part="rollout").by("way"))
    _table("Overload", overload.COLUMNS, figures.where(part="overload").values("cells"))


def _table(title: str, heads: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    if lines := [f"| {' | '.join(row)} |" for row in rows]:
        print(f"\n{title}:\n", f"| {' | '.join(heads)} |", "|---" * len(heads) + "|", *lines, sep="\n")


def _rates(loads: Figures) -> None:
    names, rows = list(loads.by("server")), []
    for work, group in loads.by("model", "connections").items():
        servers = group.by("server")
        best = _best_peer_rate(group)
        multiple = f"{servers['ortserve'].median('rate') / best:.2f}" if best and "ortserve" in servers else ""
        rows.append([work, *(servers[name].spread("rate") if name in servers else "" for name in names), multiple])
    _table("Requests a second, median (range)", [_WORK, *(LABELS[name] for name in names), "Times the best peer"], rows)


def _best_peer_rate(loads: Figures) -> float:
    return max((rounds.median("rate") for name, rounds in loads.by("server").items() if name != "ortserve"), default=0)


def _per_token(figures: Figures) -> None:
    rows = [
        [model, ours.spread("rate"), f"{ours.median('rate') / best:.2f}"]
        for model, ours in figures.where(part="per_token").by("model").items()
        if (best := _best_peer_rate(figures.where(part="load", model=model)))
    ]
    _table("After per_token", ["Model", "Requests a second", "Times the best peer on float32"], rows)


def _text(figures: Figures) -> None:
    ours = figures.where(way="ortserve")
    rows = [
        [_TEXT_WAYS[way], of.spread("rate"), f"{ours.median('rate') / of.median('rate'):.2f}"]
        + [number(of.median(field)) for field in ("p50_ms", "p99_ms", "mib")]
        for way, of in figures.by("way").items()
    ]
    heads = ["Server", "Texts a second", "ortserve's multiple of it", "p50, ms", "p99, ms", "MiB"]
    _table("Text in and embeddings out, at 64 connections", heads, rows)


def _rollout(ways: dict[str, Figures]) -> None:
    heads = {"rate": "Requests a second", "p50_ms": "p50, ms", "p99_ms": "p99, ms", "copies": "Copies a second"}
    _spreads("MiniLM at half of capacity", ways, heads)
    if len(ways) == 2:
        alone, shadowed = (rounds.median("p99_ms") for rounds in ways.values())
        print(f"\nThe shadow changes the median p99 by {shadowed / alone - 1:+.1%}.")


def _by_server(title: str, figures: Figures, cell: Callable[[Figures], str]) -> None:
    names = list(figures.by("server"))
    rows = [
        [work, *(cell(rounds) if (rounds := group.where(server=name)) else "" for name in names)]
        for work, group in figures.by("model", "connections").items()
    ]
    _table(title, [_WORK, *(LABELS[name] for name in names)], rows)


def _configuration(winner: Figures) -> str:
    record = winner.records[0]
    batch = f"{'padded ' if record['model'] in SENTENCES else ''}batch {record['batch']}"
    words = [batch if record["batch"] > 1 else "unbatched"]
    words += [f"{record[field]} {field}" for field in ("workers", "threads") if record[field] > 1]
    return ", ".join(words + ["thread pool"] * record["pooled"])


def _shares_of_bare(figures: Figures) -> None:
    loads = {
        "JSON, 64 connections": figures.where(part="load", connections=64, server="ortserve"),
        **{f"Binary, {count}": of for count, of in figures.where(part="binary").by("connections").items()},
    }
    rows = []
    for model, bare in figures.where(part="bare").by("model").items():
        own = (each.where(model=model) for each in loads.values())
        shares = [f"{ours.median('rate') / bare.median('rate'):.1%}" if ours else "" for ours in own]
        rows.append([model, bare.spread("rate"), f"{bare.median('rows'):.0f}", *shares])
    _table("ortserve's share of bare onnxruntime", ["Model", "Rows a second", "Best batch", *loads], rows)


def _spreads(title: str, groups: dict[str, Figures], heads: dict[str, str]) -> None:
    _table(title, ["", *heads.values()], ([name, *map(rounds.spread, heads)] for name, rounds in groups.items()))
