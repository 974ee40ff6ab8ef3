"""The rates as an SVG of small bar charts, in colours that read on a light page and on a dark one."""

from collections.abc import Iterator

from benchmarks.figures import LABELS, Figures

_COLUMNS, _WIDTH, _LABEL_WIDTH, _BAR_WIDTH, _LINE = 2, 400, 150, 185, 17
_INK, _OURS, _THEIRS = "#768390", "#2f81f7", "#a5aeb8"


def svg(figures: Figures) -> str:
    loads = figures.where(part="load")
    panels, panel_height = loads.by("model", "connections"), (len(loads.by("server")) + 2) * _LINE
    width, height = _COLUMNS * _WIDTH, -(-len(panels) // _COLUMNS) * panel_height + 2 * _LINE
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" role="img" '
        f'font-family="sans-serif" font-size="12" fill="{_INK}">',
        '<text y="13">Requests a second: the median, with a line over the range. Each panel has its own scale.</text>',
    ]
    for index, panel in enumerate(panels.values()):
        row, column = divmod(index, _COLUMNS)
        place = f"translate({column * _WIDTH} {row * panel_height + 2 * _LINE})"
        lines += [f'<g transform="{place}">', *_panel(panel), "</g>"]
    return "\n".join([*lines, "</svg>\n"])


def _panel(loads: Figures) -> Iterator[str]:
    model, connections = loads.records[0]["model"], loads.records[0]["connections"]
    scale = _BAR_WIDTH / max(1, *loads.values("rate"))
    yield f'<text y="10" font-weight="bold">{model}, {connections} connection{"s" * (connections > 1)}</text>'
    for line, (name, rounds) in enumerate(loads.by("server").items(), 1):
        top, rate, colour = line * _LINE, rounds.median("rate"), _OURS if name == "ortserve" else _THEIRS
        low, high = (_LABEL_WIDTH + end(rounds.values("rate")) * scale for end in (min, max))
        yield (
            f'<text x="{_LABEL_WIDTH - 6}" y="{top + 10}" text-anchor="end">{LABELS[name]}</text>'
            f'<rect x="{_LABEL_WIDTH}" y="{top}" width="{rate * scale:.0f}" height="12" fill="{colour}"/>'
            f'<path d="M{low:.0f} {top + 6}H{high:.0f}" stroke="{_INK}" stroke-width="2"/>'
            f'<text x="{high + 5:.0f}" y="{top + 10}">{rate:,.0f}</text>'
        )
