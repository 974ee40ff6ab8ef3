"""How long the fuzz tests search, and what they all expect of a reply."""

import os

from hypothesis import HealthCheck, seed, settings

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 60))
SEED = int(os.environ.get("FUZZ_SEED", 0))


def fuzzing(share=1.0):
    """`share` scales the number of examples to what each one costs."""
    chosen = settings(
        max_examples=max(2, int(EXAMPLES * share)),
        derandomize=False,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: seed(SEED)(chosen(test))


def require_no_bug(status, headers, document):
    """`document` gives the body as JSON."""
    assert status != 500, f"FUZZ_SEED={SEED}"
    if status >= 400:
        assert headers["content-type"] in ("application/json", ["application/json"])
        assert document().keys() == {"error", "code"}
