"""A request's place in its version's queue and its time there, by Triton's priorities and queue policies."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from service.core.request_context import NO_CONTEXT, RequestContext

# Without a configuration, 1 goes before requests that state no priority, and 3 and above go after them.
_UNCONFIGURED = {"priority_levels": 2**64, "default_priority_level": 2}


class QueuePolicy(NamedTuple):
    """What applies to one request."""

    # The lowest runs first. It is 0 for the default level, and even, so that a delayed request fits behind its level.
    rank: int = 0
    # How long it may wait for its run to begin. 0 is for no limit but the request's deadline.
    timeout_seconds: float = 0
    # Whether it then goes behind its level, instead of being refused.
    delays: bool = False
    # How many requests of its level may wait. 0 is for no limit.
    most_requests: int = 0


DEFAULT_POLICY = QueuePolicy()


class QueuePolicies:
    def __init__(self, dynamic_batching: Mapping[str, Any] | None) -> None:
        """None is for a model that has no configuration and is in no repository."""
        self._stated: Mapping[str, Any] = _UNCONFIGURED if dynamic_batching is None else dynamic_batching
        self._levels: int = self._stated.get("priority_levels", 0)
        self._default_level: int = min(self._stated.get("default_priority_level", self._levels), self._levels)
        self._default = self._policy(0, 0)
        # The lowest rank that its configuration provides for.
        self.first_rank = 0 if dynamic_batching is None else self._policy(1, 0).rank

    def of(self, request: RequestContext) -> QueuePolicy:
        return self._default if request is NO_CONTEXT else self._policy(request.priority, request.timeout_microseconds)

    def _policy(self, priority: int, asked_microseconds: int) -> QueuePolicy:
        level = priority if 0 < priority <= self._levels else self._default_level
        policy = self._stated.get("default_queue_policy", {})
        if self._levels:
            policy = self._stated.get("priority_queue_policy", {}).get(str(level), policy)
        microseconds = policy.get("default_timeout_microseconds", 0)
        if asked_microseconds and policy.get("allow_timeout_override"):
            microseconds = min(asked_microseconds, microseconds or asked_microseconds)
        # Without levels, `max_queue_size` has become the setting `max_queue_rows`.
        most = policy.get("max_queue_size", 0) if self._levels else 0
        return QueuePolicy(2 * (level - self._default_level), microseconds / 1e6, "timeout_action" in policy, most)
