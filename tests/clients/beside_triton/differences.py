"""Every known difference between the two servers on this repository. The tests allow no other."""

# Error messages are each server's own, apart from a model's words. So is the status, where it is listed under Triton's.
STATUSES = {}

# Models that only Triton serves.
LEFT_OUT = set()


def comparable_reply(reply):
    """ortserve adds `device`, and an empty `id`. Triton's ensembles repeat the request's sequence id and flags."""
    own = {"device", "sequence_id", "sequence_start", "sequence_end"}
    parameters = {name: value for name, value in reply.get("parameters", {}).items() if name not in own}
    return {"id": ""} | reply | {"parameters": parameters}


def comparable_configuration(configuration):
    return configuration
