"""The server's descriptions as rows of text."""

from collections.abc import Mapping
from typing import Any, TypeAlias

_Json: TypeAlias = Mapping[str, Any]
_MOST_NAMES = 8


def alias_target(target: _Json) -> str:
    """Formats an alias's target as `ortserve alias` takes it."""
    if "version" in target:
        return str(target["version"])
    return ",".join(f"{number}={weight:g}" for number, weight in target["weights"].items())


def model_rows(models: list[_Json]) -> list[tuple[str, ...]]:
    rows = [("NAME", "VERSIONS", "ALIASES", "KIND")]
    rows += [(model["name"], _versions(model), _aliases(model), _kind(model)) for model in models]
    # Without a Triton repository, every model is an uploaded ONNX file.
    has_kinds = any(model.get("in_repository") for model in models)
    return [row if has_kinds else row[:-1] for row in rows]


def version_rows(version: _Json) -> list[tuple[str, str]]:
    batching, is_onnx = version["batching"], version.get("kind", "onnx") == "onnx"
    reason = f"the checks found: {batching['reason']}" if is_onnx else batching["reason"]
    rows = [
        ("model", f"{version['name']}:{version['version']}"),
        ("kind", version.get("in_repository") and _kind(version)),
        ("created", version["created"]),
        ("sha256", is_onnx and version["sha256"]),
        ("size", version.get("size_bytes") and _in_one_unit(version["size_bytes"])),
        ("parent", version["parent"]),
        ("edits", _names([edit["op"] for edit in version["edits"]])),
        ("versions", _versions(version)),
        ("aliases", _aliases(version)),
        ("rollout", version.get("rollout") and _rollout(version["rollout"])),
        *(("input", _port(port)) for port in version["inputs"]),
        *(("output", _port(port)) for port in version["outputs"]),
        *(("step", _step(step)) for step in version.get("steps", ())),
        ("task", version.get("task")),
        ("devices", ", ".join(version["devices"]) + ("" if version["loaded"] else " (not loaded)")),
        ("fallback", version["fallback_reason"]),
        ("batching", f"{'merged' if batching['merging'] else 'not merged'}; {reason}"),
        ("settings", " ".join(f"{key}={_setting(value)}" for key, value in version["settings"].items())),
    ]
    return [(label, text) for label, text in rows if text]


def rollout_progress(status: _Json) -> str:
    steps, compared = status["steps"], status["comparison"]
    parts = [f"step {steps.index(status['step']) + 1} of {len(steps)}, {_share(status['step'])}: {status['reason']}"]
    for role, number in (("candidate", status["version"]), ("baseline", status["baseline"])):
        if (figures := status["figures"][role])["requests"]:
            median = "" if figures["median_ms"] is None else f", median {figures['median_ms']:g} ms"
            parts.append(f"version {number}: {figures['errors']} of {figures['requests']} failed{median}")
    if compared["requests"]:
        parts.append(f"{compared['disagreements']} of {compared['requests']} answers differ")
    return "; ".join(parts)


def _rollout(rollout: _Json) -> str:
    state = rollout["state"].replace("_", " ")
    return f"version {rollout['version']} {state}: {rollout['reason'] or _share(rollout['step'])}"


def _share(share: float) -> str:
    return f"{share * 100:g}% of live" if share else "shadow"


def edit_rows(result: _Json) -> list[tuple[str, str]]:
    comparison, batching = result["comparison"], result["batching"]
    inputs = "the samples" if comparison["inputs"] == "samples" else "made-up inputs"
    return [
        *(
            (part, f"{how} {_names(names)}")
            for part, changes in result["diff"].items()
            for how, names in changes.items()
            if names
        ),
        *(("input", _port(port)) for port in result["inputs"]),
        *(("output", _port(port)) for port in result["outputs"]),
        ("batching", f"{'mergeable' if batching['mergeable'] else 'not mergeable'}: {batching['reason']}"),
        *(row for name, found in comparison["outputs"].items() for row in _output_rows(name, found, inputs)),
        *([("compared", f"nothing: {comparison['reason']}")] if comparison["reason"] else []),
        *(
            [("size", _in_one_unit(size["before_bytes"], size["after_bytes"]))]
            if (size := comparison.get("size"))
            else []
        ),
        *([("speed", _speed(comparison["speed"]))] if comparison.get("speed") else []),
    ]


def _output_rows(name: str, found: _Json, inputs: str) -> list[tuple[str, str]]:
    rows = [("compared", f"{name}: {_difference(found)}, on {inputs}")]
    has_moved = found["mismatches"] or found["max_abs_diff"]
    if has_moved and (cosine := found.get("cosine")):
        rows.append(("cosine", f"{name}: least {cosine['min']:.5f}, mean {cosine['mean']:.5f}"))
    if has_moved and (labels := found.get("labels")):
        how = ", taking each vector's highest score" if found["cosine"] else ""
        rows.append(("labels", f"{name}: {labels['changed']} of {labels['total']} changed{how}"))
    return rows


def _in_one_unit(*sizes: int) -> str:
    unit, name = (2**20, "MB") if max(sizes) >= 2**20 else (2**10, "KB")
    return f"{' -> '.join(f'{size / unit:.1f}' for size in sizes)} {name}"


def _speed(speed: _Json) -> str:
    before, after = speed["before_ms"], speed["after_ms"]
    ratio = f", {before / after:.2f} times as fast" if after else ""
    shapes = _names(list(dict.fromkeys(map(str, speed["shapes"].values()))))
    return f"{before:.3f} -> {after:.3f} ms of CPU time{shapes and f' for inputs of {shapes}'}{ratio}"


def _names(names: list[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {more} more" if more > 0 else "")


def _difference(found: _Json) -> str:
    if found["reason"]:
        return str(found["reason"])
    largest = "" if found["max_abs_diff"] is None else f"largest difference {float(found['max_abs_diff']):.3g}; "
    return f"{largest}{found['mismatches']} of {found['elements']} elements differ"


def _versions(model: _Json) -> str:
    """Lists the versions, with consecutive ones shortened as in 1-40, 42."""
    runs: list[list[int]] = []
    for number in model["versions"]:
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 3 else ", ".join(map(str, run)) for run in runs)


def _kind(model: _Json) -> str:
    return f"{model['kind']}, from the Triton repository" if model.get("in_repository") else "onnx"


def _step(step: _Json) -> str:
    ref = f"{step['model']}:{step['version']}" if step["version"] else step["model"]
    return f"{ref}: {_names(list(step['inputs'].values()))} -> {_names(list(step['outputs'].values()))}"


def _aliases(model: _Json) -> str:
    return "; ".join(f"{alias} -> {alias_target(target)}" for alias, target in model["aliases"].items())


def _port(port: _Json) -> str:
    sizes = ", ".join("?" if size is None else str(size) for size in port["shape"] or ())
    shape = "(any shape)" if port["shape"] is None else f"[{sizes}]"
    return f"{port['name']}: {port['dtype']} {shape}" + (", optional" if port.get("optional") else "")


def _setting(value: object) -> str:
    if isinstance(value, dict):
        return ",".join(f"{name}={source}" for name, source in value.items()) or "{}"
    if isinstance(value, list):
        return ",".join(map(str, value))
    return "null" if value is None else str(value).removesuffix(".0")
