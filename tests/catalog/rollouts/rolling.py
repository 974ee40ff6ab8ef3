"""Starts rollouts, and reads where they stand."""

from tests.support.models import adding
from tests.support.server import wait_until


def with_candidate(server, name, candidate=None, **settings):
    """Version 1 is live and adds 1. Version 2 adds 2, unless it is given."""
    server.publish(name, adding(1), **settings)
    server.publish(name, candidate or adding(2), activate="false")


def post(server, name, headers=None, **plan):
    return server.http.post(f"/models/{name}/rollout", json={"version": 2} | plan, headers=headers)


def start(server, name, **plan):
    reply = post(server, name, **plan)
    assert reply.status_code == 202, reply.text
    return reply.json()


def status(server, name):
    reply = server.http.get(f"/models/{name}/rollout")
    assert reply.status_code == 200, reply.text
    return reply.json()


def ended(server, name):
    return wait_until(lambda: (now := status(server, name))["state"] != "running" and now, "the rollout to end")


def aliases(server, name):
    return server.http.get(f"/models/{name}").json()["aliases"]
