"""The server's configuration: flags over ORTSERVE_* variables over a file over the defaults."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BeforeValidator, Field

from service.errors import Invalid, StartupError, nearest, quote
from service.settings import Number, Settings, Word, validate

_PREFIX = "ORTSERVE_"
# Read by the command line itself.
_OTHER_VARIABLES = frozenset({"config", "url"})
# Kubernetes sets these in every pod of a namespace that has a Service named ortserve.
_SERVICE_LINK = re.compile(r"(\w+_)?(service_host|service_port\w*|port_\d+_tcp\w*)")
_NOTHING = frozenset({"", "~", "null", "none"})


def _key_list(value: object) -> object:
    return [key.strip() for key in value.split(",")] if isinstance(value, str) else value


_Keys = Annotated[list[Annotated[str, Field(pattern=r"^[!-~]+$")]], BeforeValidator(_key_list)]
_KEYS = "one key or a list of keys, in printable ASCII without spaces"
_Megabytes = Annotated[float, Field(gt=0, le=1e9), Number]
_Seconds = Annotated[float, Field(gt=0, le=86_400), Number]
_SECONDS = "a number of seconds above 0, up to 86400"


class Config(Settings):
    """The server's own settings, beside the default of each model setting."""

    host: str = Field("127.0.0.1", description="an address or a host name")
    port: Annotated[int, Field(ge=0, le=65_535), Number] = Field(8000, description="a whole number from 0 to 65535")
    store: str = Field("ortserve-store", description="the path of a folder")
    default_model: str | None = Field(None, description="a model's name or ref")
    read_only: bool = Field(False, description="true or false")
    admin_key: _Keys = Field([], description=_KEYS, repr=False)
    admin_key_file: Path | None = Field(None, description="the path of a file with one key on each line")
    predict_key: _Keys = Field([], description=_KEYS, repr=False)
    predict_key_file: Path | None = Field(None, description="the path of a file with one key on each line")
    max_body_mb: _Megabytes = Field(64, description="a number above 0")
    max_upload_mb: _Megabytes = Field(65_536, description="a number above 0")
    admission_timeout_s: _Seconds = Field(300, description=_SECONDS)
    probe_timeout_s: _Seconds = Field(60, description=_SECONDS)
    admission_memory_mb: Annotated[Literal["auto"] | _Megabytes, Word] = Field(
        "auto", description="auto, or a number above 0"
    )
    unload_after_s: _Seconds = Field(300, description=_SECONDS)
    log_level: Annotated[Literal["debug", "info", "warning", "error"], Word] = Field(
        "info", description="debug, info, warning or error"
    )
    log_format: Annotated[Literal["auto", "json", "text"], Word] = Field("auto", description="auto, json or text")

    @property
    def model_defaults(self) -> Settings:
        return Settings(**{key: getattr(self, key) for key in Settings.model_fields})


def mebibytes(amount: float) -> int:
    return int(amount * 2**20)


def load_config(file: Path | None, environment: Mapping[str, str], flags: Mapping[str, Any]) -> Config:
    values: dict[str, Any] = {}
    if file is not None:
        values |= _checked(_read_file(file), f"in {file}")
    for variable, key in _variables(environment).items():
        if key in Config.model_fields or _is_typo(key):
            values |= _checked({key: environment[variable]}, f"in {variable}")
    for key, value in flags.items():
        if value is not None:
            values |= _checked({key: value}, f"in --{key.replace('_', '-')}")
    for role in ("admin_key", "predict_key"):
        if (path := values.get(f"{role}_file")) is not None:
            keys = _checked({role: _read_keys(path)}, f"in {path}")[role]
            values[role] = values.get(role, []) + keys
    return Config(**values)


def ignored_variables(environment: Mapping[str, str]) -> list[str]:
    """ORTSERVE_* variables that resemble no setting. They may be another program's, so they only warn."""
    return [variable for variable, key in _variables(environment).items() if key not in Config.model_fields]


def _variables(environment: Mapping[str, str]) -> dict[str, str]:
    keys = {name: name[len(_PREFIX) :].lower() for name in environment if name.upper().startswith(_PREFIX)}
    return {
        name: key
        for name, key in keys.items()
        if key not in _OTHER_VARIABLES
        and not _SERVICE_LINK.fullmatch(key)
        and not environment[name].startswith("tcp://")
        # An empty variable is how compose files and shells say "unset".
        and environment[name].strip()
    }


def _is_typo(key: str) -> bool:
    return nearest(key, Config.model_fields, cutoff=0.75) is not None


def _checked(values: Mapping[str, Any], source: str) -> dict[str, Any]:
    given = dict(values)
    for key, value in values.items():
        if key in Config.model_fields and isinstance(value, str) and value.strip().lower() in _NOTHING:
            given[key] = Config.model_fields[key].default
    try:
        parsed = validate(Config, given)
    except Invalid as error:
        raise StartupError(f"{source}, {error.message}") from None
    return {key: getattr(parsed, key) for key in given}


def _read_file(file: Path) -> dict[str, Any]:
    # Scalars stay text, like variables and flags: YAML's own typing would turn `off` into false.
    try:
        loader = yaml.BaseLoader(file.read_bytes())
        root = loader.get_single_node()
        if root is None:
            return {}
        if not isinstance(root, yaml.MappingNode):
            raise StartupError(f"{file} must hold lines of the form `setting: value`")
        values: dict[str, Any] = {}
        for key_node, value_node in root.value:
            key = str(loader.construct_object(key_node)).lower()
            if key in values:
                line = key_node.start_mark.line + 1
                raise StartupError(f"{file} sets {quote(key)} again on line {line}; keep one of the two")
            values[key] = loader.construct_object(value_node, deep=True)
        return values
    except OSError as error:
        raise StartupError(f"the config file {file} cannot be read: {error.strerror}") from None
    except (yaml.YAMLError, RecursionError) as error:
        detail = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
        raise StartupError(f"{file} is not valid YAML in UTF-8: {detail}") from None


def _read_keys(path: Path) -> list[str]:
    try:
        keys = path.read_text(encoding="utf-8-sig").split()
    except (OSError, UnicodeDecodeError) as error:
        raise StartupError(f"the key file {path} cannot be read: {error}") from None
    if not keys:
        raise StartupError(f"the key file {path} is empty; write one key on each line")
    return keys
