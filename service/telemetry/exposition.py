"""Readings in Prometheus's form. prometheus_client only renders, since its own counters take a lock to count."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
    UnknownMetricFamily,
)
from prometheus_client.registry import Collector

from service import __version__
from service.core.counters import SHADOW_RESULTS, UNATTRIBUTED, Histogram, Readings, VersionMeter
from service.runtime.devices import Device
from service.runtime.providers import gpu_provider_of
from service.runtime.session import Runtime
from service.telemetry.rollout_record import Rollout
from service.telemetry.rollouts import rollout_families

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_VERSION_LABELS = ("model", "version")
_RESTART_REASONS = ("crashed", "killed", "stopped", "stuck", "sticky_error")
_SUMMED = ("_resident_memory_bytes", "_virtual_memory_bytes", "_open_fds", "_max_fds")
_TRITON_METRICS: dict[str, tuple[str, Callable[[VersionMeter], float]]] = {
    "request_success": ("Requests that were answered.", lambda meter: meter.statuses[200]),
    "count": ("Rows that were answered.", lambda meter: meter.work.rows),
    "exec_count": ("Batches that gave answers.", lambda meter: meter.work.batches),
    "pending_request_count": ("Requests waiting to run.", lambda meter: meter.queue_requests),
    "request_duration_us": ("The whole time of answered requests.", lambda meter: meter.success_seconds * 1e6),
    "queue_duration_us": ("The time of requests in the queue.", lambda meter: meter.queue_seconds.sum * 1e6),
    "compute_infer_duration_us": ("The time of requests in runs.", lambda meter: meter.work.request_seconds * 1e6),
}
_TRITON_REASONS = {200: None, 499: "CANCELED", 503: "REJECTED", 504: "REJECTED"}
_PROCESS = ProcessCollector(namespace="ortserve", registry=None)


def process_gauges() -> dict[str, float]:
    """Returns the process metrics that add up over the workers."""
    return {family.name: family.samples[0].value for family in _PROCESS.collect() if family.name.endswith(_SUMMED)}


def render(
    readings: Readings,
    meters: list[tuple[list[str], VersionMeter]],
    gauges: list[tuple[str, str, float]],
    rollouts: Mapping[str, Rollout],
    runtime: Runtime,
    started: float,
    as_triton: bool,
) -> bytes:
    """`meters` come with their labels, and each of `gauges` is a name, a meaning and a value."""
    families = _version_families(meters, readings.meters[UNATTRIBUTED])
    families += _shadow_families(meters, rollouts)
    families += rollout_families(rollouts, readings.rollout_ends)
    if as_triton:
        families += _triton_families(meters)
    families += (GaugeMetricFamily(*gauge) for gauge in gauges)
    families += _server_families(readings, runtime, started)
    families += _gpu_families(runtime.hardware.gpus)
    return generate_latest(_Families(families))


def _server_families(readings: Readings, runtime: Runtime, started: float) -> Iterator[Metric]:
    for family in _PROCESS.collect():
        if family.name.endswith(_SUMMED):
            yield GaugeMetricFamily(family.name, family.documentation, readings.gauges[family.name])
    yield CounterMetricFamily("ortserve_process_cpu_seconds", "CPU time of all workers.", readings.cpu_seconds)
    yield GaugeMetricFamily("ortserve_process_start_time_seconds", "When the server started.", started)
    restarts = CounterMetricFamily("ortserve_worker_restarts", "Workers that were replaced.", labels=["reason"])
    for reason in _RESTART_REASONS:
        restarts.add_metric([reason], readings.restarts[reason])
    yield restarts
    build = GaugeMetricFamily("ortserve_build_info", "Versions in use.", labels=["ortserve", "onnxruntime"])
    build.add_metric([__version__, runtime.version], 1)
    yield build


def _gpu_families(gpus: Sequence[Device]) -> list[Metric]:
    busy, used, total = (
        GaugeMetricFamily(f"ortserve_gpu_{name}", meaning, labels=["device"])
        for name, meaning in (
            ("utilization_ratio", "The share of time that the card was busy, for any process."),
            ("memory_used_bytes", "Memory in use on the card, by any process."),
            ("memory_total_bytes", "The card's memory."),
        )
    )
    for gpu in gpus:
        if gpu.memory_mb is not None:
            total.add_metric([gpu.label], gpu.memory_mb * 2**20)
        if (usage := gpu_provider_of(gpu).usage(gpu)) is not None:
            used.add_metric([gpu.label], usage.memory_used_mb * 2**20)
            if usage.utilization is not None:
                busy.add_metric([gpu.label], usage.utilization)
    return [busy, used, total]


class _Families(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


def _version_families(meters: list[tuple[list[str], VersionMeter]], unattributed: VersionMeter) -> list[Metric]:
    def histogram(name: str, meaning: str, *labels: str) -> HistogramMetricFamily:
        return HistogramMetricFamily(f"ortserve_{name}", meaning, labels=[*_VERSION_LABELS, *labels])

    def counter(name: str, meaning: str, *labels: str) -> CounterMetricFamily:
        return CounterMetricFamily(f"ortserve_{name}", meaning, labels=[*_VERSION_LABELS, *labels])

    def gauge(name: str, meaning: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"ortserve_{name}", meaning, labels=_VERSION_LABELS)

    families = [
        requests := counter("requests", "Predictions, by HTTP status.", "status"),
        request_seconds := histogram("request_duration_seconds", "From a prediction's headers to its reply."),
        queue_seconds := histogram("queue_duration_seconds", "From entering the queue to the first run."),
        run_seconds := histogram("run_duration_seconds", "The length of each session run.", "device"),
        batch_rows := histogram("batch_rows", "The rows in each session run."),
        queue_rows := gauge("queue_rows", "Rows waiting to run."),
        fallbacks := counter("device_fallbacks", "Loads and answers that the CPU took over from a GPU.", "reason"),
        audits := counter("merge_audits", "Merged answers that were checked against a run alone.", "result"),
        restarts := counter("python_restarts", "Processes of a Python model that were replaced.", "reason"),
        nans := counter("nan_answers", "Answers with a NaN in any output."),
        sequences := gauge("sequences_open", "Sequences that hold state."),
        state := gauge("sequence_state_bytes", "The state of the open sequences."),
        expired := counter("sequences_expired", "Sequences dropped for being idle."),
        stale := gauge("version_stale", "Workers in which it answers because a later change cannot be loaded."),
    ]
    for labels, meter in [*([(["", ""], unattributed)] if unattributed.statuses else []), *meters]:
        for status, count in meter.statuses.items():
            requests.add_metric([*labels, str(status)], count)
        _add_histogram(request_seconds, labels, meter.request_seconds)
    for labels, meter in meters:
        for reason, count in meter.fallbacks.items():
            fallbacks.add_metric([*labels, reason], count)
        for reason, count in meter.python_restarts.items():
            restarts.add_metric([*labels, reason], count)
        # Export both from zero, so that the first mismatch shows as an increase.
        for result in ("ok", "mismatch"):
            audits.add_metric([*labels, result], meter.audits[result])
        for device, seconds in meter.run_seconds.items():
            _add_histogram(run_seconds, [*labels, device], seconds)
        _add_histogram(queue_seconds, labels, meter.queue_seconds)
        _add_histogram(batch_rows, labels, meter.batch_rows)
        nans.add_metric(labels, meter.nan_answers)
        queue_rows.add_metric(labels, meter.queue_rows)
        sequences.add_metric(labels, meter.sequences)
        state.add_metric(labels, meter.state_bytes)
        expired.add_metric(labels, meter.expired_sequences)
        stale.add_metric(labels, meter.stale)
    return families


def _shadow_families(meters: list[tuple[list[str], VersionMeter]], rollouts: Mapping[str, Rollout]) -> list[Metric]:
    """Only versions that have been in a rollout have series."""
    results, kinds = (
        CounterMetricFamily(f"ortserve_shadow_{name}", meaning, labels=[*_VERSION_LABELS, label])
        for name, meaning, label in (
            ("requests", "Copies of requests that were meant for this version as a shadow.", "result"),
            ("disagreements", "Copies whose answer differed in this way.", "kind"),
        )
    )
    seconds = HistogramMetricFamily("ortserve_shadow_duration_seconds", "A copy's latency.", labels=_VERSION_LABELS)
    for labels, meter in meters:
        shadow, rollout = meter.shadow, rollouts.get(labels[0])
        if shadow.results or (rollout is not None and int(labels[1]) in (rollout.version, rollout.baseline)):
            for result in SHADOW_RESULTS:
                results.add_metric([*labels, result], shadow.results[result])
            kinds.add_metric([*labels, "changed_label"], shadow.changed_labels)
            kinds.add_metric([*labels, "new_nan"], shadow.new_nans)
            _add_histogram(seconds, labels, shadow.seconds)
    return [results, kinds, seconds]


def _triton_families(meters: list[tuple[list[str], VersionMeter]]) -> Iterator[Metric]:
    """Untyped, since prometheus_client would append `_total` to the name of a counter."""
    for name, (meaning, read) in _TRITON_METRICS.items():
        family = UnknownMetricFamily(f"nv_inference_{name}", meaning, labels=_VERSION_LABELS)
        for labels, meter in meters:
            family.add_metric(labels, int(read(meter)))
        yield family
    failures = UnknownMetricFamily(
        "nv_inference_request_failure", "Requests that failed.", labels=[*_VERSION_LABELS, "reason"]
    )
    for labels, meter in meters:
        for reason in ("REJECTED", "CANCELED", "OTHER"):
            counts = (
                count for status, count in meter.statuses.items() if _TRITON_REASONS.get(status, "OTHER") == reason
            )
            failures.add_metric([*labels, reason], sum(counts))
    yield failures


def _add_histogram(family: HistogramMetricFamily, labels: Sequence[str], histogram: Histogram) -> None:
    edges = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
    family.add_metric(labels, list(zip(edges, accumulate(histogram.counts), strict=True)), histogram.sum)
