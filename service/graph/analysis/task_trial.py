"""Tries a version's task inside the child, since a tokenizer's file can crash or hang its library as a model can."""

from pathlib import Path

import numpy as np

from service.codecs.texts import Text
from service.codecs.tokenizer import Tokenizer, unusable_tokenizer
from service.core.errors import quote
from service.core.tensors import NUMPY_DTYPES, Feeds
from service.graph.probes import probe_threads
from service.graph.sources import weights_folder
from service.runtime.onnxruntime_sessions import open_as_served
from service.runtime.session import SessionError
from service.schemas.jobs.job import Context
from service.schemas.jobs.task import TryTask
from service.schemas.model_folder import TOKENIZER, invalid_assets
from service.schemas.tasks import TextSteps

_LONGEST_REASON = 300
_SAMPLE = "A sentence, with 3 signs: é, 漢 and 🙂."


def try_task(job: TryTask, context: Context[None]) -> None:
    plan = job.plan
    if plan.text is not None and job.tokenizer is not None:
        context.begin(f"loading {TOKENIZER}")
        trials = _text_trials(job.tokenizer, plan.text, plan.name == "rerank")
    else:
        assert plan.steps is not None
        pixels = np.zeros((1, *plan.steps.shape), NUMPY_DTYPES[job.pixel_type or "float32"])
        trials = {f"an image of shape {list(plan.steps.shape)}": {plan.input: pixels}}
    context.begin("trying the model's task")
    session = open_as_served(job.source.model, weights_folder(context.scratch, job.source), probe_threads())
    for subject, feeds in trials.items():
        try:
            (output,) = session.run([plan.output], feeds, None)
        except SessionError as error:
            raise invalid_assets(f"the model fails on {subject} ({str(error)[:_LONGEST_REASON]})") from None
        has_tokens = plan.name == "embed" and bool(plan.pooling or plan.problem)
        rows = feeds["input_ids"].shape if has_tokens else (1,)
        width = 1 if plan.name == "rerank" else len(plan.labels)
        if output.shape[:-1] != rows or not output.size or width not in (0, output.shape[-1]):
            shapes = f"{list(output.shape)} for {subject}, where the task needs {[*rows, width or 'any']}"
            raise invalid_assets(f"the output {quote(plan.output)} has the shape {shapes}")


def _text_trials(file: Path, steps: TextSteps, takes_pairs: bool) -> dict[str, Feeds]:
    try:
        tokenizer = Tokenizer(file, steps)
        samples: list[Text] = [
            (_SAMPLE, _SAMPLE) if takes_pairs else _SAMPLE,
            np.array([tokenizer.vocabulary_size - 1]),
        ]
        text, last = tokenizer.tokenize(samples)
    # The library raises plain exceptions, and a panic in it is not even one.
    except BaseException as error:
        raise unusable_tokenizer(error) from None
    if len(text.ids) > steps.most_tokens:
        raise invalid_assets(f"a limit of {steps.most_tokens} tokens leaves no room beside the special ones")
    with_last = text._replace(ids=np.concatenate([text.ids[:-1], last.ids]))
    return {
        "a text": tokenizer.feeds(text),
        f"the tokenizer's last token, {last.ids[0]}, so the two do not belong together": tokenizer.feeds(with_last),
    }
