import json
from concurrent.futures import ThreadPoolExecutor

from docs.generate import commands
from service.schemas.rollouts import RolloutPlan
from tests.catalog.rollouts.rolling import with_candidate
from tests.cli.support import Command, misused, printed, refused
from tests.support.server import wait_until

QUICK = ("--step-requests", 3, "--step-s", 0)


def under_traffic(server, name, command):
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(command)
        wait_until(lambda: server.outputs(name, {"x": [0]}) and running.done(), "the command to end")
    return running.result()


def test_it_follows_a_rollout_to_its_end_and_exits_with_1_on_a_rollback(server, ortserve):
    with_candidate(server, "m")
    result = under_traffic(server, "m", lambda: ortserve("rollout", "m", 2, *QUICK, "--max-disagreement", 0))
    assert (result.returncode, result.stdout) == (1, b"")
    assert b"error: m:2 rolled back: in the shadow, version 2 disagreed" in result.stderr
    assert "version 2 rolled back: in the shadow" in printed(ortserve("show", "m"))

    result = under_traffic(server, "m", lambda: ortserve("rollout", "m", 2, *QUICK, "--steps", "1"))
    assert printed(result) == "m:2 promoted: version 2 passed every step, and is live\n"
    assert result.stderr.startswith(b"step 1 of 1, 100% of live: ")
    assert "rollout_ended" in refused(ortserve("rollout", "m", "--cancel"))


def test_it_returns_once_a_last_step_below_one_has_passed(server, ortserve):
    with_candidate(server, "held")
    result = under_traffic(server, "held", lambda: ortserve("rollout", "held", 2, *QUICK, "--steps", 0, "--json"))
    assert json.loads(printed(result)).items() >= {"state": "running", "holding": True}.items()
    assert "held:2 cancelled" in printed(ortserve("rollout", "held", "--cancel"))


def test_it_outlasts_a_restart_and_exits_with_1_on_a_cancel(start_server, tmp_path):
    server = start_server()
    with_candidate(server, "m")
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(Command(tmp_path, server.url), "rollout", "m", 2)
        wait_until(lambda: server.events("rollout changed"), "the start")
        server.stop()
        start_server("--port", server.port).http.delete("/models/m/rollout")
    assert running.result().returncode == 1
    assert b"error: m:2 cancelled" in running.result().stderr


def test_wrong_usage(offline):
    assert "--steps" in misused(offline("rollout", "m", 2, "--steps", "10%"))
    assert "VERSION" in misused(offline("rollout", "m", "--step-s", 1))


def test_the_defaults_in_its_help_are_those_of_the_server():
    shown = {option.name: option.show_default for option in commands()["rollout"].params}
    defaults = RolloutPlan(version=1).model_dump(exclude={"version"})
    assert shown["steps"] == ",".join(f"{share:g}" for share in defaults.pop("steps"))
    for name, value in defaults.items():
        assert shown[name] == ("no limit" if value is None else f"{value:g}")
