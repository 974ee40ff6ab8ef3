"""Runs and comparisons as text, in colour on a terminal."""

import json
import os
import sys
from typing import Any

import typer

from service.cli.terminal import printable, say, say_columns


def show_run(reply: dict[str, Any], dump: bool) -> None:
    say(_ran(reply))
    for number, turn in enumerate(reply.get("turns", [reply])):
        if "turns" in reply:
            _line(_paint(f"turn {number}", bold=True, underline=True))
        for summary in turn["summary"]["inputs"]:
            _value("generated" if summary["name"] in reply["generated"] else "input", summary)
        for index, step in enumerate(turn.get("steps", ())):
            _line(f"{index} {_paint(step['op_type'], fg='yellow', bold=True)} {_paint(step['node'], bold=True)}")
            for role, field in (("  in ", "inputs"), ("  out", "outputs")):
                for summary in step[field]:
                    _value(role, summary)
        for summary in turn["summary"]["outputs"]:
            _value("output", summary)
            for row in _rows(turn["outputs"][summary["name"]]) if dump else ():
                say(f"  {row}")
    if "profile" in reply:
        _profile(reply["profile"])
    for failure in reply["failures"]:
        _line(f"{_paint('FAILED', fg='red', bold=True)} {failure['assertion']}: {printable(failure['message'])}")


def show_comparison(reply: dict[str, Any]) -> None:
    say(f"a: {_ran(reply['a'])}")
    say(f"b: {_ran(reply['b'])}")
    if reply["generated"]:
        say(f"generated: {', '.join(reply['generated'])}")
    say_columns([("output", name, _extent(found)) for name, found in reply["outputs"].items()])
    if first := reply["first_divergence"]:
        when = f", in turn {first['turn']}" if first["turn"] else ""
        node = f"{printable(first['op_type'])} {_paint(first['node'], bold=True)}"
        other = "" if first["node_in_b"] == first["node"] else f" (in b, {first['node_in_b']})"
        _line(f"first divergence: {node}{printable(other + when)}")
        say(f"  {first['output']}: {_extent(first)}")
        if first["position"] is not None:
            say(f"  at {first['position']}, a has {first['a']!r} and b has {first['b']!r}")
    verdict = _paint("the same", fg="green") if reply["ok"] else _paint("DIFFERENT", fg="red", bold=True)
    _line(f"{verdict} (rtol {reply['rtol']:g}, atol {reply['atol']:g})")


def _ran(side: dict[str, Any]) -> str:
    version = "" if side["version"] is None else f":{side['version']}"
    return f"{side['model']}{version} on {side['device']}"


def _extent(found: dict[str, Any]) -> str:
    largest = "" if found["max_abs_diff"] is None else f"; the largest difference is {float(found['max_abs_diff']):.3g}"
    return found["reason"] or f"{found['mismatches']} of {found['elements']} elements differ{largest}"


def _value(role: str, summary: dict[str, Any]) -> None:
    name = _paint(summary["name"] or "-", fg="cyan")
    if summary["dtype"] is None:
        _line(f"{role} {name}  absent")
        return
    parts = [name, _paint(f"{summary['dtype']} {summary['shape']}", fg="green")]
    if summary["min"] is not None:
        parts.append(f"min {_number(summary['min'])} max {_number(summary['max'])}")
    if summary["non_finite"]:
        parts.append(_paint(f"{summary['non_finite']} not finite", fg="red", bold=True))
    is_text = "string" in summary["dtype"] and "map(" not in summary["dtype"]
    first = [repr(item) if is_text else _number(item) for item in summary["first"]]
    more = ["..."] if summary["elements"] > len(first) else []
    _line(f"{role} {'  '.join(parts)}  {_paint(', '.join(first + more), dim=True)}")


def _number(item: Any) -> str:
    return f"{item:.6g}" if isinstance(item, float) else str(item)


def _rows(value: Any) -> list[str]:
    """JSON, with a line for each innermost row or item."""
    if not (isinstance(value, list) and value and isinstance(value[0], list | dict)):
        return [json.dumps(value, ensure_ascii=False)]
    lines: list[str] = []
    for number, item in enumerate(value, 1):
        lines += _rows(item)
        lines[-1] += "," if number < len(value) else "]"
    return [(" " if number else "[") + line for number, line in enumerate(lines)]


def _profile(timings: list[dict[str, Any]]) -> None:
    measured = [each for each in timings if each["time_ms"] is not None]
    rows = [(each["node"], each["op_type"], each["device"], f"{each['time_ms']:.3f}") for each in measured]
    say_columns([("node", "operator", "device", "ms"), *rows])


def _paint(text: object, **style: Any) -> str:
    return typer.style(printable(text), **style)


def _line(painted: str) -> None:
    typer.echo(painted, color=sys.stdout.isatty() and not os.environ.get("NO_COLOR"))
