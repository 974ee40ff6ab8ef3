// Reads /metrics, and turns readings into rates.

const SAMPLE =
  /^ortserve_(requests_total|request_duration_seconds_bucket|batch_rows_(?:sum|count)|queue_rows|rollout_state)\{(.*)\} (\S+)$/gm;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/g;
const GAUGES = ["queue_rows", "rollout_state"];

/** For each model, each of its series by name and labels. */
export function parseMetrics(text) {
  const models = new Map();
  for (const [, name, labelText, value] of text.matchAll(SAMPLE)) {
    const labels = Object.fromEntries(labelText.matchAll(LABEL).map(([, label, content]) => [label, content]));
    if (!models.has(labels.model)) models.set(labels.model, new Map());
    models.get(labels.model).set(`${name} ${labelText}`, { name, labels, value: Number(value) });
  }
  return models;
}

/** The state of a model's latest rollout, if it has had one. */
export const rolloutState = (series = new Map()) =>
  series.values().find(({ name, value }) => name === "rollout_state" && value)?.labels.state;

/**
 * One model between two readings: what each counter gained, and the gauges as they are now.
 * It is null if a count fell, as after a restart, since nobody knows what was counted before that.
 */
export function interval(now = new Map(), before = new Map(), seconds) {
  const samples = [...now].map(([key, sample]) =>
    GAUGES.includes(sample.name) ? sample : { ...sample, value: sample.value - (before.get(key)?.value ?? 0) },
  );
  return samples.some(({ value }) => value < 0) ? null : { samples, seconds };
}

/** As Prometheus's histogram_quantile. `buckets` are upper bounds with cumulative counts, in order. */
function quantile(share, buckets) {
  const rank = share * (buckets.at(-1)?.[1] ?? 0);
  if (!rank) return null;
  const at = buckets.findIndex(([, below]) => below >= rank);
  const [[low, before], [high, upTo]] = [buckets[at - 1] ?? [0, 0], buckets[at]];
  return high === Infinity ? low : low + ((high - low) * (rank - before)) / (upTo - before);
}

const sum = (items, field = "value") => items.reduce((total, item) => total + item[field], 0);

/** Over some intervals, of one version or else of all. What was not measured is null. */
export function figures(intervals, version) {
  const named = (wanted, within = intervals) =>
    within.flatMap(({ samples }) =>
      samples.filter(({ name, labels }) => name === wanted && (!version || Number(labels.version) === version)),
    );
  const byBound = Map.groupBy(named("request_duration_seconds_bucket"), ({ labels: { le } }) =>
    le === "+Inf" ? Infinity : Number(le),
  );
  const buckets = [...byBound].map(([bound, samples]) => [1000 * bound, sum(samples)]).sort((a, b) => a[0] - b[0]);
  const [answers, runs] = [named("requests_total"), sum(named("batch_rows_count"))];
  const failed = answers.filter(({ labels, value }) => value && labels.status !== "200");
  const [requests, failures] = [sum(answers), sum(failed)];
  return {
    requests,
    failures,
    statuses: [...new Set(failed.map(({ labels }) => labels.status))].sort(),
    rate: intervals.length ? requests / sum(intervals, "seconds") : null,
    errors: requests ? failures / requests : null,
    p50: quantile(0.5, buckets),
    p99: quantile(0.99, buckets),
    batch: runs ? sum(named("batch_rows_sum")) / runs : null,
    queue: intervals.length ? sum(named("queue_rows", intervals.slice(-1))) : null,
  };
}
