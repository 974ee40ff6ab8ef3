"""Decides a version's task, and how it is computed, as sentence-transformers and transformers would."""

from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from service.core.assets import standard_assets
from service.core.errors import Invalid, listing, quote
from service.core.settings import Settings
from service.core.tensors import Signature, Spec
from service.schemas.analysis import Analysis
from service.schemas.model_folder import PREPROCESSOR, TOKENIZER, ModelFolder, PoolingConfig, invalid_assets
from service.schemas.preprocessing import read_preprocessor
from service.schemas.tasks import Activation, TaskName, TaskPlan, TextSteps

# A text is cut here if no file states a limit.
MOST_TOKENS = 2**15
NO_TASK = "no_task"

_TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_TOKEN_OUTPUTS = ("token_embeddings", "last_hidden_state")
_POOLED_OUTPUT = "sentence_embedding"
_POSITIONS_AFTER_PADDING = ("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet", "longformer")


def plan_task(folder: ModelFolder, analysis: Analysis, settings: Settings) -> TaskPlan:
    """Reads files. What cannot work becomes the plan's `problem`, whose code is NO_TASK unless a file is at fault."""
    signature = analysis.signature
    try:
        if settings.task == "none":
            raise _no_task("its `task` is none", "PATCH `task` to auto")
        if not folder.files:
            raise _no_task(
                "it came without a tokenizer or configuration",
                f"upload the model's folder with its {TOKENIZER} or {PREPROCESSOR}, or the file with assets=inherit",
            )
        _require_exact_names(folder)
        name = _implied_task(folder, signature) if settings.task == "auto" else settings.task
        if name == "classify_image":
            return _with_logits(_image_plan(folder, signature), folder, signature)
        plan = TaskPlan(name, text=_text_steps(folder, analysis))
        return (
            _embedding(plan, folder, signature, settings) if name == "embed" else _with_logits(plan, folder, signature)
        )
    except Invalid as error:
        return TaskPlan(problem=error.within())


def _no_task(cause: str, remedy: str) -> Invalid:
    return Invalid(NO_TASK, f"the model takes no text or image, since {cause}; send `inputs`, or {remedy}")


def _require_exact_names(folder: ModelFolder) -> None:
    """A file that is overlooked for its letter case would change the answers unseen."""
    for name in (PurePosixPath(path).name for path in folder.files):
        if name != name.lower() and standard_assets([name.lower()]):
            raise invalid_assets(f"{quote(name)} is read only under the name {quote(name.lower())}")


def _implied_task(folder: ModelFolder, signature: Signature) -> TaskName:
    config, outputs = folder.config, signature.output_by_name
    architecture = config.architectures[0] if config.architectures else ""
    if folder.sentence.model_type not in ("SentenceTransformer", "CrossEncoder"):
        raise _no_task(f"it is a {quote(folder.sentence.model_type)}", "set `task`")
    if architecture.endswith("ForImageClassification"):
        return "classify_image"
    # A checkpoint that was saved with a head can be exported without it.
    has_embeddings = any(name in outputs for name in (*_TOKEN_OUTPUTS, _POOLED_OUTPUT))
    if architecture.endswith("ForSequenceClassification") and ("logits" in outputs or not has_embeddings):
        is_cross_encoder = folder.modules or config.sentence_transformers or config.sbert_ce_default_activation_function
        count = len(config.id2label) if config.id2label else _width(_logits(signature))
        return "rerank" if count == 1 and (is_cross_encoder or not config.problem_type) else "classify"
    is_encoder = architecture.endswith("Model") and not architecture.endswith("HeadModel")
    if has_embeddings or is_encoder or any(module.kind == "Pooling" for module in folder.modules):
        return "embed"
    cause = f"no task serves the architecture {quote(architecture)}" if architecture else "no architecture is named"
    raise _no_task(cause, "set `task`")


def _text_steps(folder: ModelFolder, analysis: Analysis) -> TextSteps:
    if TOKENIZER not in folder.files:
        remedy = "add one with transformers' `AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)`"
        raise _no_task(f"its folder has no {TOKENIZER}", remedy)
    inputs = tuple(spec for spec in analysis.signature.inputs if spec.name in _TOKEN_INPUTS)
    others = [spec.name for spec in analysis.signature.required if spec not in inputs]
    if others or (ids := analysis.signature.input_by_name.get("input_ids")) is None:
        cause = f"no tokenizer gives {listing(others)}" if others else "it has no input 'input_ids'"
        raise _no_task(cause, f"export it with only {listing(_TOKEN_INPUTS)}")
    if odd := [spec.name for spec in inputs if not _has_rank(spec, 2) or spec.dtype == "string"]:
        raise _no_task(f"{listing(odd)} must hold numbers of shape [batch, length]", "export it so")
    fixed = _width(ids)
    if fixed and "attention_mask" not in analysis.signature.input_by_name:
        raise _no_task("its length is fixed, and it has no 'attention_mask'", "export it with a dynamic length")
    if folder.transformer.processing_kwargs or "message" in folder.transformer.modality_config:
        raise invalid_assets("'processing_kwargs' and chat templates in 'sentence_bert_config.json' are not supported")
    config, sentence = folder.config, folder.sentence
    pad_id = None
    if config.model_type in _POSITIONS_AFTER_PADDING:
        pad_id = 1 if config.pad_token_id is None else config.pad_token_id
    positions = (config.max_position_embeddings or 0) - (0 if pad_id is None else pad_id + 1)
    limits = [folder.tokenizer.model_max_length, fixed, *(limit.most for limit in analysis.length_limits)]
    # A length that sentence-transformers' own file states wins over config.json.
    if folder.transformer.max_seq_length is None:
        limits.append(positions)
    return TextSteps(
        inputs=inputs,
        config=folder.tokenizer,
        model_type=config.model_type,
        most_tokens=int(min(limit for limit in (*limits, MOST_TOKENS) if limit and limit >= 1)),
        fixed_length=fixed,
        lower_case=folder.transformer.do_lower_case,
        prompt=sentence.prompts.get(sentence.default_prompt_name or "") or "",
        position_pad_id=pad_id,
    )


def _embedding(plan: TaskPlan, folder: ModelFolder, signature: Signature, settings: Settings) -> TaskPlan:
    stated, normalizes, unsupported = _read_modules(folder)
    pooled = signature.output_by_name.get(_POOLED_OUTPUT)
    # A default of the server may be meant for another model, so it only fills in where the files are silent.
    has_say = {"pooling": stated is not None or pooled is not None, "normalize": bool(folder.modules)}
    overruled = [key for key in has_say if has_say[key] and key not in settings.model_fields_set]
    warnings = [
        f"the server's default for `{key}` is not used, since the model's files decide it; PATCH it to overrule them"
        for key in overruled
        if getattr(settings, key) != "auto"
    ]
    settings = settings.model_copy(update=dict.fromkeys(overruled, "auto"))
    normalize = normalizes if settings.normalize == "auto" else settings.normalize
    plan = replace(plan, normalize=normalize, most_dimensions=folder.sentence.truncate_dim, warnings=tuple(warnings))
    tokens = _output(signature, _TOKEN_OUTPUTS, 3, but=("logits",))
    modes = {"auto": stated.modes if stated else (), "last": ("lasttoken",)}.get(settings.pooling, (settings.pooling,))
    pools_prompt = stated is None or stated.include_prompt
    if pooled is None and tokens is None and settings.task == "embed":
        pooled = _output(signature, (), 2, but=("logits", "pooler_output"))
    # A pooled export has run all the modules, but is not told where a prompt ends.
    is_as_exported = (
        (settings.pooling == "auto" or (stated is not None and modes == stated.modes))
        and (normalize or not normalizes)
        and (pools_prompt or not (plan.text and plan.text.prompt))
    )
    if pooled is not None and is_as_exported:
        return replace(plan, output=pooled.name)
    if pooled is not None and (tokens is None or unsupported):
        cause = f"{quote(pooled.name)} is pooled in the graph, which `pooling`, `normalize` or a prompt would change"
        raise _no_task(cause, "set `pooling` and `normalize` to auto")
    if tokens is None:
        raise _no_task(f"it has no output {listing((*_TOKEN_OUTPUTS, _POOLED_OUTPUT))}", "export it with one")
    if unsupported:
        raise _unsupported_modules(unsupported, f"export the model with all its modules, as {_POOLED_OUTPUT!r}")
    if stated is not None and modes != stated.modes:
        warnings.append(
            f"`pooling` is {settings.pooling}, but the files state {listing(stated.modes)}; auto follows them"
        )
    if modes and not folder.modules and settings.normalize == "auto":
        warnings.append("the embeddings are not normalized, since no file says so; set `normalize` to true or false")
    plan = replace(plan, warnings=tuple(warnings))
    problem = Invalid(
        "pooling_required",
        "the model's files do not say how its tokens are pooled; set `pooling` to mean, cls or last as its model card "
        "says, and `normalize` to true for embeddings of length 1",
    )
    return replace(
        plan, output=tokens.name, pooling=modes, pools_prompt=pools_prompt, problem=None if modes else problem
    )


def _read_modules(folder: ModelFolder) -> tuple[PoolingConfig | None, bool, list[str]]:
    """Returns the pooling, whether the last module normalizes, and the types of the modules that are not computed."""
    modules, pooling = [module for module in folder.modules if module.kind != "Dropout"], None
    if modules and modules[0].kind == "Transformer" and (path := modules.pop(0).path.strip("./")):
        raise invalid_assets(f"modules.json has its Transformer in {quote(path)}, and not in the folder itself")
    if modules and modules[0].kind == "Pooling" and (path := f"{modules.pop(0).path}/config.json") in folder.files:
        pooling = folder.read(path, PoolingConfig)
    normalizes = False
    if modules and modules[-1].kind == "Normalize":
        names = folder.read(f"{modules[-1].path}/config.json", dict[str, Any])
        if normalizes := all(names.get(f"module_{end}_name") in (None, _POOLED_OUTPUT) for end in ("input", "output")):
            modules.pop()
    return pooling, normalizes, [module.type for module in modules]


def _unsupported_modules(types: list[str], remedy: str) -> Invalid:
    return Invalid(
        "unsupported_module",
        f"modules.json has {listing(types)}, which the server does not compute; {remedy}, "
        "or set `task` to none to serve only `inputs`",
    )


def _image_plan(folder: ModelFolder, signature: Signature) -> TaskPlan:
    if PREPROCESSOR not in folder.files:
        raise _no_task(f"its folder has no {PREPROCESSOR}", "add that file")
    pixels, *others = signature.required or [None]
    if pixels is None or others or not (_has_rank(pixels, 4) and "float" in pixels.dtype):
        raise _no_task("it needs other inputs than one of [batch, channels, height, width]", "export it so")
    steps = read_preprocessor(folder.read(PREPROCESSOR, dict[str, Any]), folder.config.model_type)
    return TaskPlan("classify_image", input=pixels.name, steps=steps)


def _with_logits(plan: TaskPlan, folder: ModelFolder, signature: Signature) -> TaskPlan:
    logits, config = _logits(signature), folder.config
    if unsupported := [module.type for module in folder.modules if module.kind != "Transformer"]:
        raise _unsupported_modules(unsupported, "export a model that needs none of them")
    names = config.id2label or {}
    labels = tuple(str(names[index]) for index in range(len(names)) if index in names)
    count = _width(logits) or len(names)
    if names and (len(labels), len(names)) != (count, count):
        raise invalid_assets(f"'id2label' in config.json does not name the {count} values of {quote(logits.name)}")
    if plan.name == "rerank" and count > 1:
        raise _no_task(f"a reranker gives one logit, and it gives {count}", "set `task` to classify")
    activation: Activation = "softmax"
    if config.problem_type == "regression" and plan.name == "classify":
        activation = "none"
    elif config.problem_type == "multi_label_classification" or count == 1:
        activation = "sigmoid"
    return replace(plan, output=logits.name, labels=labels, activation=activation)


def _logits(signature: Signature) -> Spec:
    if (logits := _output(signature, ("logits",), 2, but=("pooler_output", _POOLED_OUTPUT))) is None:
        raise _no_task("it has no output 'logits' of shape [batch, labels]", "export it with its classifier")
    return logits


def _output(signature: Signature, names: tuple[str, ...], rank: int, but: tuple[str, ...]) -> Spec | None:
    """Returns the output of this rank that has one of these names, or else the only one that is not ruled out."""
    fitting = {spec.name: spec for spec in signature.outputs if _has_rank(spec, rank) and "float" in spec.dtype}
    others = [spec for name, spec in fitting.items() if name not in but and spec.shape is not None]
    return next((fitting[name] for name in names if name in fitting), others[0] if len(others) == 1 else None)


def _has_rank(spec: Spec, rank: int) -> bool:
    return spec.is_tensor and spec.is_supported and (spec.shape is None or len(spec.shape) == rank)


def _width(spec: Spec) -> int | None:
    return size if spec.shape and isinstance(size := spec.shape[-1], int) else None
