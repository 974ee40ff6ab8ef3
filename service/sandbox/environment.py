"""What a child process may see of the server's variables, and which files hold secrets."""

import re
from collections.abc import Mapping

from service.core.config import Config
from service.runtime.providers.variables import DRIVER_VARIABLES

_NEEDED = re.compile(
    "|".join(
        (
            # The system, its loader and its locales.
            r"PATH|HOME|USER|LOGNAME|TZ|XDG_\w+|(DY)?LD_\w+|GLIBC_TUNABLES|MALLOC_\w+",
            r"LANG|LANGUAGE|LC_\w+|LOCPATH|GCONV_PATH|NIX_LD\w*|LOCALE_ARCHIVE",
            # Python and the libraries.
            r"PYTHON\w+|__PYVENV_LAUNCHER__|VIRTUAL_ENV|CONDA_PREFIX|(ORT|ONNX|NPY|PROTOCOL_BUFFERS)_\w+",
            # Threads.
            r"(OMP|GOMP|KMP|MKL|OPENBLAS|VECLIB)_\w+",
            *DRIVER_VARIABLES,
        )
    )
)
# Keeps out secrets, such as a vendor's API key, that the patterns above would let through.
_SECRET = re.compile(r"KEY|TOKEN|SECRET|PASSW|CREDENTIAL|AUTH")
# Where the libraries of pre- and postprocessing keep their downloads.
_CACHES = re.compile(
    r"HF_(HOME|HUB_CACHE)|(HUGGINGFACE_HUB|TRANSFORMERS)_CACHE|(SENTENCE_TRANSFORMERS|TORCH|XDG_CACHE)_HOME"
    r"|TIKTOKEN_CACHE_DIR"
)
_FOR_PYTHON_MODELS = re.compile(
    _CACHES.pattern + r"|HF_ENDPOINT|HF_HUB_(OFFLINE|DISABLE_XET|(DOWNLOAD|ETAG)_TIMEOUT)|TRANSFORMERS_OFFLINE"
    r"|NLTK_DATA|TMPDIR|TOKENIZERS_PARALLELISM|(RAYON|OPENBLAS)_NUM_THREADS|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE"
)
# They would point another interpreter at the server's own packages.
_OF_THIS_INTERPRETER = ("PYTHONHOME", "__PYVENV_LAUNCHER__", "VIRTUAL_ENV", "CONDA_PREFIX")
_FILE_VARIABLES = (
    "ORTSERVE_CONFIG",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
    "OTEL_EXPORTER_OTLP_CLIENT_KEY",
    "OTEL_EXPORTER_OTLP_TRACES_CLIENT_KEY",
)


def child_environment(config: Config, environment: Mapping[str, str]) -> dict[str, str]:
    kept = {
        name: value
        for name, value in environment.items()
        if name in config.child_variables or (_NEEDED.fullmatch(name) and not _SECRET.search(name))
    }
    # numpy's BLAS would spend part of the memory cap on a buffer for each core.
    return kept | {"OPENBLAS_NUM_THREADS": "1"}


def python_environment(config: Config, environment: Mapping[str, str]) -> dict[str, str]:
    """The variables of a Python model's process."""
    kept = child_environment(config, environment)
    if config.python_interpreter is not None:
        kept = {name: value for name, value in kept.items() if name not in _OF_THIS_INTERPRETER}
    for name, value in environment.items():
        if name in config.python_variables or _FOR_PYTHON_MODELS.fullmatch(name):
            kept[name] = value
    # Bytecode would be written into the repository.
    return kept | dict.fromkeys(("PYTHONDONTWRITEBYTECODE", "ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY"), "1")


def cache_folders(environment: Mapping[str, str]) -> list[str]:
    named = [value for name, value in environment.items() if _CACHES.fullmatch(name)]
    return named if "XDG_CACHE_HOME" in environment else [*named, "~/.cache"]


def python_ports(config: Config) -> list[int]:
    """The ports that a Python model may connect to. Without an admin key, the server would take it for its admin."""
    own = () if config.admin_key else (config.port, config.grpc_port)
    return [port for port in config.python_ports if port not in own]


def secret_files(config: Config, environment: Mapping[str, str]) -> list[str]:
    # The certificate's file may hold its key too.
    own = (config.admin_key_file, config.predict_key_file, config.tls_key_file, config.tls_cert_file)
    return [str(file) for file in (*own, *map(environment.get, _FILE_VARIABLES)) if file]
