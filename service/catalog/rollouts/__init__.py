"""Takes a version from shadow through canary to live, or back. See docs/rollouts.md."""
