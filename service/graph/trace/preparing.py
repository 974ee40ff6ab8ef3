"""Turns a run's texts, images or table into the model's inputs, as a prediction does."""

from service.codecs.images import prepare, read_images
from service.codecs.tables.formats import TableBody
from service.codecs.texts import read_texts
from service.codecs.tokenizer import Tokenizer, missing_tokenizers
from service.core.columns import with_columns
from service.core.errors import Invalid, ServiceError, listing
from service.core.state import with_optional_state
from service.core.tensors import NUMPY_DTYPES, Feeds, Signature
from service.graph.trace.engine import Engine
from service.schemas.jobs.run import Preparation
from service.schemas.runs import RunRequest
from service.schemas.tasks import TaskPlan


def prepared_turns(request: RunRequest, preparation: Preparation, engine: Engine) -> tuple[list[Feeds], list[str]]:
    """Returns the turns and any warnings. There are no turns if the request gives the tensors itself."""
    if request.text is not None:
        return _from_texts(request.text, preparation)
    if request.images is not None:
        return _from_images(request.images, preparation.plan, engine.signature), []
    if isinstance(request.inputs, TableBody):
        from service.codecs.tables.reading import feeds_from_body

        signature = with_columns(with_optional_state(engine.signature, engine.state), preparation.columns)
        return [feeds_from_body(request.inputs, signature)], []
    return [], []


def _from_texts(texts: object, preparation: Preparation) -> tuple[list[Feeds], list[str]]:
    if (steps := preparation.plan.text) is None or preparation.tokenizer is None:
        raise _not_taken("text", preparation.plan)
    if missing := missing_tokenizers():
        raise missing
    tokenizer = Tokenizer(preparation.tokenizer, steps)
    tokens = tokenizer.tokenize(read_texts(texts, "text"))
    cut = [index for index, each in enumerate(tokens) if each.is_truncated]
    which = "the text was" if len(tokens) == 1 else f"the texts at the positions {listing(cut)} were"
    warnings = [f"{which} cut to the model's {steps.most_tokens} tokens"] if cut else []
    return [tokenizer.feeds(each) for each in tokens], warnings


def _from_images(images: object, plan: TaskPlan, signature: Signature) -> list[Feeds]:
    if plan.steps is None:
        raise _not_taken("images", plan)
    dtype, turns = NUMPY_DTYPES[signature.input_by_name[plan.input].dtype], list[Feeds]()
    for index, file in enumerate(read_images(images)):
        try:
            turns.append({plan.input: prepare(file, plan.steps)[None].astype(dtype, copy=False)})
        except ServiceError as error:
            raise error.within(f"item {index} of 'images'") from None
    return turns


def _not_taken(field: str, plan: TaskPlan) -> ServiceError:
    if plan.name is not None:
        return Invalid("wrong_task", f"the model's task is {plan.name}, which takes no `{field}`; send `inputs`")
    return plan.problem.within() if plan.problem else Invalid("no_task", "the model has no task; send `inputs`")
