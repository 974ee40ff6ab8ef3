"""The configuration files of a folder in the hub's layout, with the fields that change a task's answer."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar

from pydantic import AliasChoices, BaseModel, Field, PositiveInt, TypeAdapter, ValidationError

from service.core.errors import Invalid, quote

TOKENIZER = "tokenizer.json"
PREPROCESSOR = "preprocessor_config.json"
_MOST_ASSET_CONFIG_BYTES = 2**24
# Early releases of sentence-transformers named the file after the architecture. It still takes the first of these.
_TRANSFORMER_CONFIGS = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)

PoolingMode: TypeAlias = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
_Form = TypeVar("_Form")


class _File(BaseModel, defer_build=True):
    """Built on first use, to keep the start quick."""


class ModelConfig(_File):
    """config.json."""

    architectures: list[str] | None = None
    model_type: str | None = None
    id2label: dict[int, str | int] | None = None
    problem_type: str | None = None
    max_position_embeddings: int | None = Field(
        None, validation_alias=AliasChoices("max_position_embeddings", "n_positions")
    )
    pad_token_id: int | None = None
    # Only a cross-encoder has these.
    sentence_transformers: dict[str, Any] | None = None
    sbert_ce_default_activation_function: str | None = None


class TokenizerConfig(_File):
    """tokenizer_config.json."""

    tokenizer_class: str | None = None
    model_max_length: float | None = Field(None, gt=0, validation_alias=AliasChoices("model_max_length", "max_len"))
    truncation_side: Literal["left", "right"] | None = None
    model_input_names: list[str] | None = None
    do_lower_case: bool | None = None
    strip_accents: bool | None = None
    tokenize_chinese_chars: bool | None = None
    add_prefix_space: bool | None = None
    split_special_tokens: bool = False
    added_tokens_decoder: dict[int, dict[str, Any]] = {}


class Module(_File):
    """An entry of modules.json."""

    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """The class's name, for a module of sentence-transformers itself. Its packages have moved between releases."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class TransformerConfig(_File):
    """sentence_bert_config.json."""

    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    tokenizer_args: dict[str, Any] = Field({}, validation_alias=AliasChoices("tokenizer_args", "processor_kwargs"))
    processing_kwargs: dict[str, Any] | None = None
    modality_config: dict[str, Any] = {}


class PoolingConfig(_File):
    """The Pooling module's config.json. Older releases wrote a flag for each mode."""

    pooling_mode: PoolingMode | list[PoolingMode] | None = None
    include_prompt: bool = True
    cls: bool = Field(False, alias="pooling_mode_cls_token")
    max: bool = Field(False, alias="pooling_mode_max_tokens")
    mean: bool = Field(False, alias="pooling_mode_mean_tokens")
    mean_sqrt_len_tokens: bool = Field(False, alias="pooling_mode_mean_sqrt_len_tokens")
    weightedmean: bool = Field(False, alias="pooling_mode_weightedmean_tokens")
    lasttoken: bool = Field(False, alias="pooling_mode_lasttoken")

    @property
    def modes(self) -> tuple[str, ...]:
        """The modes whose results are joined, in order."""
        if self.pooling_mode:
            return (self.pooling_mode,) if isinstance(self.pooling_mode, str) else tuple(self.pooling_mode)
        return tuple(name for name, is_on in self if is_on is True and name != "include_prompt") or ("mean",)


class SentenceConfig(_File):
    """config_sentence_transformers.json."""

    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None


@dataclass(frozen=True)
class ModelFolder:
    """Reads a file when it is first needed, and raises Invalid if it is not what its name says."""

    # Local files, by their paths in the folder.
    files: Mapping[str, Path]

    def read(self, path: str, form: type[_Form], default: bytes = b"{}") -> _Form:
        if (file := self.files.get(path)) is not None and file.stat().st_size > _MOST_ASSET_CONFIG_BYTES:
            raise invalid_assets(f"{quote(path)} is over {_MOST_ASSET_CONFIG_BYTES} bytes")
        try:
            return TypeAdapter(form).validate_json(file.read_bytes() if file else default)
        except ValidationError as error:
            first = error.errors()[0]
            where = f" at {quote(first['loc'][0])}" if first["loc"] else ""
            raise invalid_assets(f"{quote(path)} is not valid{where} ({first['msg']})") from None

    @cached_property
    def config(self) -> ModelConfig:
        return self.read("config.json", ModelConfig)

    @cached_property
    def modules(self) -> list[Module]:
        return self.read("modules.json", list[Module], b"[]")

    # sentence-transformers reads these two only beside modules.json.
    @cached_property
    def transformer(self) -> TransformerConfig:
        name = next((name for name in _TRANSFORMER_CONFIGS if name in self.files), "")
        return self.read(name if self.modules else "", TransformerConfig)

    @cached_property
    def sentence(self) -> SentenceConfig:
        return self.read("config_sentence_transformers.json" if self.modules else "", SentenceConfig)

    @cached_property
    def tokenizer(self) -> TokenizerConfig:
        stated = {"model_max_length": length} if (length := self.transformer.max_seq_length) else {}
        own = self.read("tokenizer_config.json", TokenizerConfig).model_dump()
        try:
            return TokenizerConfig.model_validate(own | stated | self.transformer.tokenizer_args)
        except ValidationError:
            raise invalid_assets("the tokenizer's arguments in 'sentence_bert_config.json' are not valid") from None


def invalid_assets(cause: str) -> Invalid:
    return Invalid(
        "invalid_assets", f"{cause}; correct the model's folder, or set `task` to none to serve only `inputs`"
    )
