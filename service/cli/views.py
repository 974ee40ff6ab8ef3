"""The server's descriptions as rows of text."""

from collections.abc import Mapping
from typing import Any, TypeAlias

_Json: TypeAlias = Mapping[str, Any]


def alias_target(target: _Json) -> str:
    """As `ortserve alias` takes it."""
    if "version" in target:
        return str(target["version"])
    return ",".join(f"{number}={weight:g}" for number, weight in target["weights"].items())


def model_rows(models: list[_Json]) -> list[tuple[str, str, str]]:
    return [("NAME", "VERSIONS", "ALIASES"), *((model["name"], _versions(model), _aliases(model)) for model in models)]


def version_rows(version: _Json) -> list[tuple[str, str]]:
    batching = version["batching"]
    rows = [
        ("model", f"{version['name']}:{version['version']}"),
        ("created", version["created"]),
        ("sha256", version["sha256"]),
        ("parent", version["parent"]),
        ("versions", _versions(version)),
        ("aliases", _aliases(version)),
        *(("input", _port(port)) for port in version["inputs"]),
        *(("output", _port(port)) for port in version["outputs"]),
        ("devices", ", ".join(version["devices"]) + ("" if version["loaded"] else " (not loaded)")),
        ("fallback", version["fallback_reason"]),
        ("batching", f"{'merged' if batching['merging'] else 'not merged'}; the checks found: {batching['reason']}"),
        ("settings", " ".join(f"{key}={_setting(value)}" for key, value in version["settings"].items())),
    ]
    return [(label, text) for label, text in rows if text]


def _versions(model: _Json) -> str:
    """Runs are shortened, as in 1-40, 42."""
    runs: list[list[int]] = []
    for number in model["versions"]:
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 3 else ", ".join(map(str, run)) for run in runs)


def _aliases(model: _Json) -> str:
    return "; ".join(f"{alias} -> {alias_target(target)}" for alias, target in model["aliases"].items())


def _port(port: _Json) -> str:
    sizes = ", ".join("?" if size is None else str(size) for size in port["shape"] or ())
    shape = "(any shape)" if port["shape"] is None else f"[{sizes}]"
    return f"{port['name']}: {port['dtype']} {shape}" + (", optional" if port.get("optional") else "")


def _setting(value: object) -> str:
    """As `--set` takes it."""
    if isinstance(value, list):
        return ",".join(map(str, value))
    return "null" if value is None else str(value).removesuffix(".0")
