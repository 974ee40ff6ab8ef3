"""The ortserve command."""
