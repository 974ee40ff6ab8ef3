"""A run: each turn's answer, with the steps, the profile and the assertions that were asked for."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import orjson

from service.codecs.outputs import encode_json
from service.codecs.run_request import parse_compare_request, parse_run_request
from service.core.errors import Invalid, TooLarge, quote, suggest
from service.core.tensors import Feeds
from service.graph.trace.archive import Archive
from service.graph.trace.assertions import Judge
from service.graph.trace.comparing import Comparing
from service.graph.trace.engine import Engine, Values, running
from service.graph.trace.feeding import Feeder, bound_sizes, check_symbols, given_turns
from service.graph.trace.preparing import prepared_turns
from service.graph.trace.profiling import Profiler
from service.graph.trace.sanity import Finding, insane_floats, most_telling, unchecked_floats
from service.graph.trace.summaries import Stepper, summarize, tensors_of
from service.schemas.jobs.job import Caps, Context
from service.schemas.jobs.run import OUTPUTS_FILE, REPLY_FILE, REQUEST_FILE, STEPS_FILE, Outcome, Run, out_of_memory
from service.schemas.runs import Failure, Ports, RunRequest

_MOST_JSON_ELEMENTS = 2**24
_MOST_STEPS = 250_000
_MOST_INSANE_VALUES = 50


def perform(run: Run, context: Context[Outcome]) -> Outcome:
    """Runs the job's one subject or compares its two, and writes the reply in the scratch folder."""
    scratch, caps = context.scratch, context.caps
    body = (scratch / REQUEST_FILE).read_bytes()
    try:
        if len(run.subjects) == 1:
            request = parse_run_request(body, run.media_type, run.query, caps.samples_bytes)
            return Running(run, request, caps, scratch).perform()
        reply = Comparing(run, parse_compare_request(body), caps, scratch).perform()
    except MemoryError:
        raise out_of_memory(caps) from None
    (scratch / REPLY_FILE).write_text(reply.model_dump_json(), encoding="utf-8")
    return Outcome(device=reply.a.device, failures=int(not reply.ok), warnings=reply.warnings)


class Running:
    def __init__(self, run: Run, request: RunRequest, caps: Caps, scratch: Path) -> None:
        self._request = request
        self._scratch = scratch
        self._engine = engine = Engine(run.subjects[0], request, request.seed, scratch, request.assertions.sane_floats)
        check_symbols(request.symbols, engine.signature)
        file_bytes = max(caps.samples_bytes, caps.trace_bytes)
        prepared, warnings = prepared_turns(request, run.preparation, engine)
        self._given = prepared or given_turns(request, engine.signature, engine.state, file_bytes)
        self._given_warnings = [*run.warnings, *warnings]
        if len(self._given) > 1 and not (engine.state or prepared):
            self._given_warnings.append("the model has no `state`, so nothing is carried from one turn to the next")
        self._judge = Judge(request.assertions, engine, len(self._given), file_bytes)
        self._names = self._output_names()

        is_npz = "npz" in run.results
        results = {"steps" if request.steps else "outputs"} if is_npz else run.results
        self._wants_json = "json" in results
        self._stepper = Stepper(engine.graph) if request.steps and self._wants_json else None
        if self._stepper and len(self._given) * len(engine.graph.nodes) > _MOST_STEPS:
            raise TooLarge("run_too_large", f"the run has over {_MOST_STEPS} steps; send fewer turns, or ask for npz")
        self._profiler = Profiler(engine, scratch) if request.profile and self._wants_json else None
        self._saved_outputs = (
            Archive(scratch / OUTPUTS_FILE, caps.trace_bytes, not is_npz) if "outputs" in results else None
        )
        self._saved_steps = Archive(scratch / STEPS_FILE, caps.trace_bytes, True) if "steps" in results else None
        self._saves_all = not is_npz

        self._failures: list[Failure] = []
        self._insane: list[Finding] = []
        self._insane_count = 0
        self._elements = 0
        self._turns: list[bytes] = []

    def perform(self) -> Outcome:
        feeder, count = Feeder(self._engine, self._request), len(self._given)
        for number, given in enumerate(self._given):
            with running(f"turn {number}" if count > 1 else "the run"):
                feeder.advance(self._turn(number, feeder.feeds(given)))
        of_turns = [*(finding.failure for finding in self._insane), *self._failures]
        self._failures = sorted(of_turns, key=lambda failure: failure.turn or 0)
        self._failures += (*unchecked_floats(self._engine), *self._judge.of_model())
        warnings = [*self._given_warnings, *self._warnings()]
        if self._wants_json:
            self._write_reply(
                [name for name in self._engine.signature.input_by_name if name in feeder.generated], warnings
            )
        return Outcome(device=self._engine.device, failures=len(self._failures), warnings=warnings)

    def _turn(self, number: int, feeds: Feeds) -> Values:
        engine, is_sane = self._engine, self._request.assertions.sane_floats
        values = feeds | engine.trace(feeds) if is_sane or self._stepper or self._saved_steps else {}
        answer = engine.answer(feeds, values)
        if is_sane:
            insane = insane_floats(engine, values, answer)
            self._name_turn(number, (finding.failure for finding in insane))
            self._insane = most_telling(self._insane + insane, _MOST_INSANE_VALUES)
            self._insane_count += len(insane)
        sizes = bound_sizes(engine.signature.input_by_name, feeds)
        self._failures += self._name_turn(number, self._judge.of_turn(number, answer, sizes))
        if self._profiler:
            self._profiler.run(feeds)
        self._save(f"turn_{number}/" if len(self._given) > 1 else "", values, answer)
        if self._wants_json:
            self._turns.append(self._encode_turn(feeds, values, answer))
        return answer

    def _name_turn(self, turn: int, failures: Iterable[Failure]) -> list[Failure]:
        found = list(failures)
        for failure in found if len(self._given) > 1 else ():
            failure.turn, failure.message = turn, f"in turn {turn}, {failure.message}"
        return found

    def _save(self, prefix: str, values: Values, answer: Values) -> None:
        if self._saved_outputs:
            self._saved_outputs.add(
                prefix, [(name, answer[name]) for name in (answer if self._saves_all else self._names)]
            )
        if self._saved_steps:
            steps = [
                (f"{node.name}:{index}" if index else node.name, values.get(name))
                for node in self._engine.graph.nodes
                for index, name in enumerate(node.outputs)
            ]
            self._saved_steps.add(prefix, steps)

    def _encode_turn(self, feeds: Feeds, values: Values, answer: Values) -> bytes:
        outputs = {name: answer[name] for name in self._names}
        self._elements += sum(array.size for _, array in tensors_of(list(outputs.values())))
        if self._elements > _MOST_JSON_ELEMENTS:
            raise TooLarge(
                "run_too_large",
                f"the outputs have over {_MOST_JSON_ELEMENTS} elements, too many for JSON; ask for npz, or name fewer",
            )
        ports = Ports(
            inputs=[summarize(name, feeds[name]) for name in self._engine.signature.input_by_name if name in feeds],
            outputs=[summarize(*output) for output in answer.items()],
        )
        fields: dict[str, Any] = {"summary": ports.model_dump()}
        if self._stepper:
            fields["steps"] = [step.model_dump() for step in self._stepper.steps(values)]
        return encode_json(fields, outputs)

    def _write_reply(self, generated: list[str], warnings: list[str]) -> None:
        engine = self._engine
        reply: dict[str, Any] = {
            "model": engine.subject.name,
            "version": engine.subject.version,
            "device": engine.device,
            "ok": not self._failures,
            "failures": [failure.model_dump() for failure in self._failures],
            "generated": generated,
            "warnings": warnings,
        }
        if self._profiler:
            reply["profile"] = [timing.model_dump() for timing in self._profiler.timings()]
        has_turns = self._request.turns is not None or len(self._turns) > 1
        # The turns are encoded already, and join the object before its closing brace.
        rest = b'"turns":[%b]}' % b",".join(self._turns) if has_turns else self._turns[0][1:]
        (self._scratch / REPLY_FILE).write_bytes(orjson.dumps(reply)[:-1] + b"," + rest)

    def _warnings(self) -> list[str]:
        warnings = [warning for each in (self._saved_outputs, self._saved_steps) if each for warning in each.close()]
        warnings += self._judge.warnings
        if self._insane_count > _MOST_INSANE_VALUES:
            warnings.append(
                f"of {self._insane_count} values with a NaN or an infinity, only the first {_MOST_INSANE_VALUES} are "
                "listed, counting first those where one began"
            )
        return warnings

    def _output_names(self) -> tuple[str, ...]:
        known = self._engine.signature.output_names
        for name in self._request.outputs or ():
            if name not in known:
                raise Invalid("unknown_output", f"the model has no output {quote(name)}; {suggest(name, known)}")
        return known if self._request.outputs is None else tuple(self._request.outputs)
