"""The server's configuration. Flags override ORTSERVE_* variables, which override the file and the defaults."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from service.core.errors import Invalid, NotFound, StartupError, nearest
from service.core.key_file import read_keys
from service.core.names import parse_ref
from service.core.settings import Number, Settings, Word, fold_case, validate
from service.core.web_names import Hosts, Origins, Prefix, comma_separated

_PREFIX = "ORTSERVE_"
# Read by the command line itself.
_OTHER_VARIABLES = frozenset({"ca_file", "config", "url"})
# Kubernetes sets these in every pod of a namespace that has a Service named ortserve.
_SERVICE_LINK = re.compile(r"(\w+_)?(service_host|service_port\w*|port_\d+_(tcp|udp|sctp)\w*)")
_NULL = frozenset({"", "~", "null"})
_FORM = "lines of the form `setting: value`"


def _ref(text: str) -> str:
    try:
        parse_ref(text)
    except NotFound:
        raise ValueError("not a ref") from None
    return text


def _folder(path: Path) -> Path:
    # Symbolic links are not resolved, so that one that is moved to each new release stays the same repository.
    folder = Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111
    if not os.path.isdir(folder):  # noqa: PTH112
        raise ValueError("not a folder")
    return folder


def _ports(value: object) -> object:
    return [] if fold_case(value) == "none" else comma_separated(value)


_Keys = Annotated[list[Annotated[str, Field(pattern=r"^[!-~]+$")]], BeforeValidator(comma_separated)]
_KEYS = "one key or a list of keys, in printable ASCII without spaces"
_Variables = Annotated[list[Annotated[str, Field(pattern=r"^\w+$")]], BeforeValidator(comma_separated)]
_VARIABLES = "a list of names of environment variables"
_Megabytes = Annotated[float, Field(gt=0, le=1e9), Number]
_AutoOrMegabytes = Annotated[Literal["auto"] | _Megabytes, Word]
_Port = Annotated[int, Field(ge=0, le=65_535), Number]
_Seconds = Annotated[float, Field(gt=0, le=86_400), Number]
_SECONDS = "a number of seconds above 0, up to 86400"


class Config(Settings):
    """The server's own settings, beside the default of each model setting."""

    host: str = Field("127.0.0.1", description="an address or a host name")
    port: _Port = Field(8000, description="a whole number from 0 to 65535")
    grpc_port: _Port | None = Field(None, description="a whole number from 0 to 65535")
    store: str = Field("ortserve-store", description="the path of a folder, or s3://BUCKET/PREFIX")
    triton_repository: Annotated[Path, AfterValidator(_folder)] | None = Field(
        None, description="the path of a folder that exists, with a folder for each model"
    )
    s3_endpoint: str | None = Field(None, description="a URL such as https://HOST:PORT", repr=False)
    s3_region: str | None = Field(None, description="a region such as eu-west-1")
    s3_credentials: Annotated[Literal["keys", "platform", "anonymous"], Word] = Field(
        "keys", description="keys, platform or anonymous"
    )
    s3_access_key_id: str | None = Field(None, description="one key", repr=False)
    s3_secret_access_key: str | None = Field(None, description="one key", repr=False)
    cache_dir: Path | None = Field(None, description="the path of a folder")
    cache_mb: _Megabytes = Field(10_240, description="a number above 0")
    memory_budget_mb: _AutoOrMegabytes = Field("auto", description="auto, or a number above 0")
    gpu_budget_mb: _AutoOrMegabytes = Field("auto", description="auto, or a number above 0")
    default_model: Annotated[str, AfterValidator(_ref)] | None = Field(
        None, description="a model's name or ref, such as iris or iris:3"
    )
    workers: Annotated[int, Field(ge=1, le=256), Number] = Field(1, description="a whole number from 1 to 256")
    drain_delay_s: Annotated[float, Field(ge=0, le=3600), Number] = Field(1, description="seconds from 0 to 3600")
    drain_timeout_s: _Seconds = Field(120, description=_SECONDS)
    stuck_after_s: _Seconds = Field(30, description=_SECONDS)
    read_only: bool = Field(False, description="true or false")
    republish: bool = Field(False, description="true or false")
    admin_key: _Keys = Field([], description=_KEYS, repr=False)
    admin_key_file: Path | None = Field(None, description="the path of a file with one key on each line")
    predict_key: _Keys = Field([], description=_KEYS, repr=False)
    predict_key_file: Path | None = Field(None, description="the path of a file with one key on each line")
    tls_cert_file: Path | None = Field(None, description="the path of a certificate chain in PEM form")
    tls_key_file: Path | None = Field(None, description="the path of a private key in PEM form")
    root_path: Prefix | None = Field(None, description="a path such as /ml, which does not begin as a route does")
    cors_origins: Origins = Field([], description="* or a list of origins such as https://app.example:8443")
    allowed_hosts: Hosts = Field([], description="* or a list of host names, without scheme or port")
    max_output_mb: _Megabytes = Field(256, description="a number above 0")
    max_run_memory_mb: _AutoOrMegabytes = Field("auto", description="auto, or a number above 0")
    max_queued_mb: _Megabytes = Field(1024, description="a number above 0")
    max_kept_mb: _Megabytes = Field(256, description="a number above 0")
    max_queue_wait_s: _Seconds = Field(10, description=_SECONDS)
    client_timeout_s: _Seconds = Field(30, description=_SECONDS)
    max_body_mb: _Megabytes = Field(64, description="a number above 0")
    max_upload_mb: _Megabytes = Field(65_536, description="a number above 0")
    admission_timeout_s: _Seconds = Field(300, description=_SECONDS)
    probe_timeout_s: _Seconds = Field(60, description=_SECONDS)
    run_timeout_s: _Seconds = Field(300, description=_SECONDS)
    max_trace_mb: _Megabytes = Field(1024, description="a number above 0")
    admission_memory_mb: _AutoOrMegabytes = Field("auto", description="auto, or a number above 0")
    child_variables: _Variables = Field([], description=_VARIABLES)
    python_interpreter: str | None = Field(None, description="the path or the name of a Python, from 3.8, with numpy")
    python_variables: _Variables = Field([], description=_VARIABLES)
    python_ports: Annotated[list[_Port], BeforeValidator(_ports)] = Field(
        [443], description="a list of TCP ports such as [443, 6379], or none"
    )
    python_memory_mb: _AutoOrMegabytes = Field("auto", description="auto, or a number above 0")
    python_start_timeout_s: _Seconds = Field(300, description=_SECONDS)
    max_sequences: Annotated[int, Field(ge=1, le=1_000_000_000), Number] = Field(
        10_000, description="a whole number from 1"
    )
    sequence_idle_s: _Seconds = Field(300, description=_SECONDS)
    max_state_mb: _Megabytes = Field(1024, description="a number above 0")
    unload_after_s: _Seconds = Field(300, description=_SECONDS)
    triton_metrics: Annotated[Literal["auto"] | bool, Word] = Field("auto", description="auto, true or false")
    log_level: Annotated[Literal["debug", "info", "warning", "error"], Word] = Field(
        "info", description="debug, info, warning or error"
    )
    log_format: Annotated[Literal["auto", "json", "text"], Word] = Field("auto", description="auto, json or text")
    slow_request_ms: Annotated[float, Field(ge=0, le=86_400_000), Number] = Field(
        1000, description="a number of milliseconds from 0 to 86400000"
    )
    access_log: bool = Field(False, description="true or false")
    otlp_endpoint: Annotated[str, Field(pattern=r"^https?://[^/\s]+\S*$")] | None = Field(
        None, description="a URL such as http://HOST:4318", repr=False
    )

    @property
    def model_defaults(self) -> Settings:
        # No field counts as set, so `model_fields_set` tells a model's own settings from these.
        return Settings.model_construct(set(), **{key: getattr(self, key) for key in Settings.model_fields})

    @property
    def has_triton_metrics(self) -> bool:
        return self.triton_repository is not None if self.triton_metrics == "auto" else self.triton_metrics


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
            keys = _checked({role: read_keys(path)}, f"in {path}")[role]
            values[role] = values.get(role, []) + keys
    config = Config(**values)
    _keep_store_out_of_repository(config)
    return config


def _keep_store_out_of_repository(config: Config) -> None:
    repository = config.triton_repository
    if repository is None or "://" in config.store:
        return
    if Path(config.store).expanduser().resolve().is_relative_to(repository.resolve()):
        raise StartupError(
            f"the store {config.store} is inside the Triton repository, which is never written to; "
            "name another folder with --store"
        )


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
    given = {key: _read_text(key, value) if isinstance(value, str) else value for key, value in values.items()}
    try:
        parsed = validate(Config, given)
    except Invalid as error:
        raise StartupError(f"{source}, {error.message}") from None
    return {key: getattr(parsed, key) for key in given}


def _read_text(key: str, text: str) -> object:
    text = text.strip()
    if (field := Config.model_fields.get(key)) is None:
        return text
    # `gpus: none` or `timeout_ms: none` must not quietly mean the default, which is the opposite.
    means_default = text.lower() in _NULL or (text.lower() == "none" and field.default in (None, []))
    return field.default if means_default else text


def _read_file(file: Path) -> dict[str, Any]:
    # Imported late, since it is slow and many servers have no file.
    from service.core.yaml_file import YamlError, read_yaml

    try:
        values = read_yaml(file, _FORM, is_settings=True)
    except OSError as error:
        raise StartupError(f"the config file {file} cannot be read: {error.strerror}") from None
    except YamlError as error:
        raise StartupError(str(error)) from None
    if not isinstance(values, dict | None):
        raise StartupError(f"{file} must hold {_FORM}")
    return values or {}
