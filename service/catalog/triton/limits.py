"""The limits of a Triton configuration, and the error for one that is wrong."""

from service.core.errors import Invalid

MOST_CONFIG_BYTES = 2**20
# For all of a model's label files, and again for its initial states. Its record holds them.
MOST_FILE_BYTES = 2**22


def invalid(cause: str, remedy: str) -> Invalid:
    return Invalid("invalid_config", f"{cause}; {remedy}")
