"""What a rollout does on the request path: it counts outcomes, and replays copies of requests."""
