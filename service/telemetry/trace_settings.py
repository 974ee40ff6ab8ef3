"""Where traces go and which are sampled, from `otlp_endpoint` and OpenTelemetry's standard variables.

The library itself reads those for headers, certificates, compression, timeouts and the resource.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from service.core.errors import StartupError

_TRACES_PATH = "/v1/traces"
_PARENT_BASED = "parentbased_"
_RATIOS = {"always_on": 1.0, "always_off": 0.0, "traceidratio": None}
# https://www.w3.org/TR/trace-context/#traceparent-header. Only a later version may have more fields.
_TRACEPARENT = re.compile(
    rb"(?:00(?=.{53}\s*$)|(?!00|ff)[0-9a-f]{2})-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(?:-|\s*$)"
)


def parse_traceparent(header: bytes | None) -> tuple[int, int, bool] | None:
    """Returns the trace's id, the parent span's id and the sampled flag, or None unless the header is valid."""
    found = _TRACEPARENT.match(header) if header else None
    return found and (int(found[1], 16), int(found[2], 16), bool(int(found[3], 16) & 1))


@dataclass(frozen=True, slots=True)
class Sampler:
    """Decides as the library's samplers do, which would take several microseconds for each request."""

    follows_parent: bool
    # A trace is sampled if the lower 64 bits of its id are below this.
    bound: int

    def samples(self, trace_id: int, parent_is_sampled: bool | None) -> bool:
        if parent_is_sampled is not None and self.follows_parent:
            return parent_is_sampled
        return trace_id & 0xFFFF_FFFF_FFFF_FFFF < self.bound


@dataclass(frozen=True)
class TraceSettings:
    endpoint: str
    over_grpc: bool
    sampler: Sampler
    most_queued: int
    delay_seconds: float


def trace_settings(otlp_endpoint: str | None, environment: Mapping[str, str]) -> TraceSettings | None:
    """Gives None unless the user has named an endpoint. Raises StartupError for a variable that cannot be used."""
    variables = {name: text.strip() for name, text in environment.items() if name.startswith("OTEL_") and text.strip()}
    exact = None if otlp_endpoint else variables.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    endpoint = exact or otlp_endpoint or variables.get("OTEL_EXPORTER_OTLP_ENDPOINT")
    is_disabled = variables.get("OTEL_SDK_DISABLED", "").lower() == "true"
    if endpoint is None or is_disabled or "otlp" not in variables.get("OTEL_TRACES_EXPORTER", "otlp").lower():
        return None
    name = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"
    name = name if name in variables else "OTEL_EXPORTER_OTLP_PROTOCOL"
    over_grpc = _choice(variables, name, "http/protobuf", "grpc") == "grpc"
    if not (over_grpc or exact):
        endpoint = endpoint.rstrip("/").removesuffix(_TRACES_PATH) + _TRACES_PATH
    most_queued = int(_number(variables, "OTEL_BSP_MAX_QUEUE_SIZE", 2048, 1, 1_000_000))
    delay_ms = _number(variables, "OTEL_BSP_SCHEDULE_DELAY", 1000, 1, 3_600_000)
    return TraceSettings(endpoint, over_grpc, _sampler(variables), most_queued, delay_ms / 1000)


def _sampler(variables: Mapping[str, str]) -> Sampler:
    name = _choice(variables, "OTEL_TRACES_SAMPLER", *(_PARENT_BASED + each for each in _RATIOS), *_RATIOS)
    if (ratio := _RATIOS[name.removeprefix(_PARENT_BASED)]) is None:
        ratio = _number(variables, "OTEL_TRACES_SAMPLER_ARG", 1, 0, 1)
    return Sampler(name.startswith(_PARENT_BASED), round(ratio * 2**64))


def _choice(variables: Mapping[str, str], name: str, *choices: str) -> str:
    """The first choice is the default."""
    if (value := variables.get(name, choices[0]).lower()) not in choices:
        raise StartupError(f"{name} is not valid; use one of {', '.join(choices)}")
    return value


def _number(variables: Mapping[str, str], name: str, default: int, least: int, most: int) -> float:
    try:
        value = float(variables.get(name, default))
    except ValueError:
        value = math.nan
    if not least <= value <= most:
        raise StartupError(f"{name} is not valid; use a number from {least} to {most}")
    return value
