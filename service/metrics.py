"""Prometheus metrics. Counting is plain arithmetic on the event loop; the library only renders it."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from service import __version__
from service.runtime.session import Runtime
from service.runtime.usage import read_usage

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_ROWS = tuple(2**power for power in range(13))
_VERSION_LABELS = ("model", "version")


class _Histogram:
    __slots__ = ("_bounds", "_counts", "_sum")

    def __init__(self, bounds: Sequence[float] = _SECONDS) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def add_to(self, family: HistogramMetricFamily, labels: Sequence[str]) -> None:
        edges = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        family.add_metric(labels, list(zip(edges, accumulate(self._counts), strict=True)), self._sum)


class VersionMeter:
    def __init__(self) -> None:
        self.queue_rows = 0
        self.sequences = 0
        self.state_bytes = 0
        self.expired_sequences = 0
        self.statuses = Counter[int]()
        self.fallbacks = Counter[str]()
        self.request_seconds = _Histogram()
        self.queue_seconds = _Histogram()
        self.run_seconds = defaultdict[str, _Histogram](_Histogram)
        self.batch_rows = _Histogram(_ROWS)

    def answered(self, status: int, seconds: float) -> None:
        self.statuses[status] += 1
        self.request_seconds.observe(seconds)

    def waited(self, seconds: float) -> None:
        self.queue_seconds.observe(seconds)

    def ran(self, device: str, rows: int, seconds: float) -> None:
        self.run_seconds[device].observe(seconds)
        self.batch_rows.observe(rows)

    def fell_back(self, reason: str) -> None:
        self.fallbacks[reason] += 1

    def sequence_expired(self) -> None:
        self.expired_sequences += 1


class Metrics(Collector):
    def __init__(self, runtime: Runtime) -> None:
        # For requests that never reached a version: a caller's own names must not become series.
        self.unattributed = VersionMeter()
        self._runtime = runtime
        self._meters = defaultdict[str, defaultdict[int, VersionMeter]](lambda: defaultdict(VersionMeter))
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(namespace="ortserve", registry=self._registry)

    def meter(self, model: str, version: int) -> VersionMeter:
        return self._meters[model][version]

    def retain(self, model: str, versions: Container[int]) -> None:
        meters = self._meters[model]
        for version in [version for version in meters if version not in versions]:
            del meters[version]
        if not meters:
            del self._meters[model]

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield from self._version_families()
        yield from self._sequence_families()
        yield from self._gpu_families()
        build = GaugeMetricFamily("ortserve_build_info", "Versions in use.", labels=["ortserve", "onnxruntime"])
        build.add_metric([__version__, self._runtime.version], 1)
        yield build

    def _version_families(self) -> list[Metric]:
        def histogram(name: str, meaning: str, *labels: str) -> HistogramMetricFamily:
            return HistogramMetricFamily(f"ortserve_{name}", meaning, labels=[*_VERSION_LABELS, *labels])

        def counter(name: str, meaning: str, label: str) -> CounterMetricFamily:
            return CounterMetricFamily(f"ortserve_{name}", meaning, labels=[*_VERSION_LABELS, label])

        requests = counter("requests", "Predictions, by HTTP status.", "status")
        fallbacks = counter("device_fallbacks", "Loads and answers that the CPU took over from a GPU.", "reason")
        request_seconds = histogram("request_duration_seconds", "From a prediction's headers to its reply.")
        queue_seconds = histogram("queue_duration_seconds", "From entering the queue to the first run.")
        run_seconds = histogram("run_duration_seconds", "The length of each session run.", "device")
        batch_rows = histogram("batch_rows", "The rows in each session run.")
        queue_rows = GaugeMetricFamily("ortserve_queue_rows", "Rows waiting to run.", labels=_VERSION_LABELS)

        def add_requests(labels: list[str], meter: VersionMeter) -> None:
            for status, count in meter.statuses.items():
                requests.add_metric([*labels, str(status)], count)
            meter.request_seconds.add_to(request_seconds, labels)

        if self.unattributed.statuses:
            add_requests(["", ""], self.unattributed)
        for model, meters in self._meters.items():
            for version, meter in meters.items():
                labels = [model, str(version)]
                add_requests(labels, meter)
                for reason, count in meter.fallbacks.items():
                    fallbacks.add_metric([*labels, reason], count)
                for device, seconds in meter.run_seconds.items():
                    seconds.add_to(run_seconds, [*labels, device])
                meter.queue_seconds.add_to(queue_seconds, labels)
                meter.batch_rows.add_to(batch_rows, labels)
                queue_rows.add_metric(labels, meter.queue_rows)
        return [requests, request_seconds, queue_seconds, run_seconds, batch_rows, queue_rows, fallbacks]

    def _sequence_families(self) -> list[Metric]:
        labels = _VERSION_LABELS
        sequences = GaugeMetricFamily("ortserve_sequences_open", "Sequences that hold state.", labels=labels)
        state = GaugeMetricFamily("ortserve_sequence_state_bytes", "The state of the open sequences.", labels=labels)
        expired = CounterMetricFamily("ortserve_sequences_expired", "Sequences dropped for being idle.", labels=labels)
        for model, meters in self._meters.items():
            for version, meter in meters.items():
                sequences.add_metric([model, str(version)], meter.sequences)
                state.add_metric([model, str(version)], meter.state_bytes)
                expired.add_metric([model, str(version)], meter.expired_sequences)
        return [sequences, state, expired]

    def _gpu_families(self) -> list[Metric]:
        busy, used, total = (
            GaugeMetricFamily(f"ortserve_gpu_{name}", meaning, labels=["device"])
            for name, meaning in (
                ("utilization_ratio", "The share of time that the card was busy, for any process."),
                ("memory_used_bytes", "Memory in use on the card, by any process."),
                ("memory_total_bytes", "The card's memory."),
            )
        )
        for gpu in self._runtime.hardware.gpus:
            total.add_metric([gpu.device], gpu.memory_mb * 2**20)
            if (usage := read_usage(gpu)) is not None:
                busy.add_metric([gpu.device], usage.utilization)
                used.add_metric([gpu.device], usage.memory_used_mb * 2**20)
        return [busy, used, total]
