"""Every known difference between the two servers on this repository. The tests allow no other."""

from pathlib import Path

REPOSITORY = Path(__file__).with_name("repository")
_ENSEMBLES = {
    file.parent.name for file in REPOSITORY.glob("*/config.pbtxt") if "ensemble_scheduling" in file.read_text()
}

# Error messages are each server's own, apart from a model's words. So is the status, where it is listed under Triton's.
STATUSES = {
    # The second is for a turn of a sequence that has not begun.
    "400": ("422", "409"),
    "INVALID_ARGUMENT": ("FAILED_PRECONDITION",),
    # A model that fails on a request is no fault of the server's.
    "500": ("422",),
    "501": ("422",),
    "INTERNAL": ("INVALID_ARGUMENT",),
    "UNIMPLEMENTED": ("INVALID_ARGUMENT",),
}


def comparable_reply(reply):
    """ortserve adds `device`, and an empty `id`. Triton's ensembles repeat the request's sequence id and flags."""
    own = {"device", "sequence_id", "sequence_start", "sequence_end"}
    parameters = {name: value for name, value in reply.get("parameters", {}).items() if name not in own}
    # Triton gives an ensemble's outputs in the order of a hash table.
    if reply["model_name"] in _ENSEMBLES:
        reply["outputs"].sort(key=lambda output: output["name"])
    return {"id": ""} | reply | {"parameters": parameters}


def comparable_configuration(configuration):
    """ortserve also knows a field that is newer than this Triton."""
    configuration.get("ensemble_scheduling", {}).pop("max_inflight_requests", None)
    return configuration
