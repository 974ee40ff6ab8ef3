"""The speed targets, judged on a run's medians. A row is the work, the target, the figure and whether it is met."""

from collections.abc import Iterator

from benchmarks.figures import LABELS, Figures, number

Row = tuple[str, str, str, bool]

_MULTIPLES = {"mlp, 1": 2, "forest, 1": 2, "mlp, 64": 1.5, "forest, 64": 1.5, "sentences, 64": 1.2}
_P99_NO_WORSE = ("mlp, 64", "forest, 64")


def judged(figures: Figures) -> Iterator[Row]:
    yield from _against_peers(figures)
    for heavy, rounds in figures.where(part="neighbour").by("heavy").items():
        p99, heavy_ms = rounds.median("p99_ms"), rounds.median("heavy_ms")
        target = f"p99 under a quarter of one {'request' if heavy == 'images' else 'batch'}"
        yield f"mlp beside {heavy}", target, f"{number(p99)} of {number(heavy_ms)} ms", p99 < heavy_ms / 4
    for work, rounds in figures.where(part="scale").by("work").items():
        share = rounds.median("scaled") / rounds.median("usual")
        yield work, "80% of the rate", f"{share:.1%}", share >= 0.8
    starts = figures.where(part="start").by("server")
    if {"ortserve", "mosec"} <= starts.keys():
        for field, target, unit in (("seconds", "no slower than mosec", "s"), ("mib", "no larger than mosec", "MiB")):
            ours, theirs = starts["ortserve"].median(field), starts["mosec"].median(field)
            yield "start", target, f"{number(ours)} against {number(theirs)} {unit}", ours <= theirs


def best_peer(servers: dict[str, Figures]) -> str | None:
    """None unless both ortserve and a peer were measured."""
    peers = [name for name in servers if name != "ortserve"] if "ortserve" in servers else []
    return max(peers, key=lambda name: servers[name].median("rate"), default=None)


def _against_peers(figures: Figures) -> Iterator[Row]:
    for work, loads in figures.where(part="load").by("model", "connections").items():
        servers = loads.by("server")
        ours = servers.get("ortserve")
        if peer := best_peer(servers):
            multiple, wanted = ours.median("rate") / servers[peer].median("rate"), _MULTIPLES.get(work, 1)
            target = "at least the best peer" if wanted == 1 else f"{wanted} times the best peer"
            yield work, target, f"{multiple:.2f} times {LABELS[peer]}", multiple >= wanted
            if work in _P99_NO_WORSE:
                p99, theirs = ours.median("p99_ms"), servers[peer].median("p99_ms")
                yield work, "p99 no worse than that peer's", f"{number(p99)} against {number(theirs)} ms", p99 <= theirs
        if ours and work in ("dense, 64", "minilm, 64") and (bare := figures.where(part="bare", model=work[:-4])):
            share = ours.median("rate") / bare.median("rate")
            yield work, "toward 90% of bare onnxruntime", f"{share:.1%}", share >= 0.9
