"""Every known difference between the two servers on this repository. The tests allow no other."""

# Error messages are each server's own, apart from a model's words. So is the status, where it is listed under Triton's.
STATUSES = {}

# Models that only Triton serves.
LEFT_OUT = set()


def comparable_reply(reply):
    return reply


def comparable_configuration(configuration):
    return configuration
