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


def secret_files(config: Config, environment: Mapping[str, str]) -> list[str]:
    # The certificate's file may hold its key too.
    own = (config.admin_key_file, config.predict_key_file, config.tls_key_file, config.tls_cert_file)
    return [str(file) for file in (*own, *map(environment.get, _FILE_VARIABLES)) if file]
