import json

import numpy as np
import pytest

from tests.clients.beside_triton import differences
from tests.clients.beside_triton.pair import outcome, values

BROKEN = {"cannot_start", "cycle", "failed_step", "missing_step", "wrong_batch", "wrong_datatype", "wrong_size"}
SOUND = {folder.name for folder in differences.REPOSITORY.iterdir()} - BROKEN
SERVED = sorted(SOUND)


def test_the_same_models_are_ready(both):
    theirs, ours = both.each(lambda client: {name for name in SOUND | BROKEN if client.is_model_ready(name)})
    assert ours == theirs == SOUND


def test_the_index_has_the_same_versions_ready(both):
    def ready(client):
        index = client.get_model_repository_index()
        entries = index["models"] if client.is_grpc else index
        return {(each["name"], each["version"]) for each in entries if each.get("state") == "READY"}

    theirs, ours = both.each(ready)
    assert ours == theirs
    assert ("scale", "2") in ours


@pytest.mark.parametrize("model", SERVED)
def test_metadata(both, model):
    theirs, ours = both.each(lambda client: client.get_model_metadata(model))
    assert ours == theirs


@pytest.mark.parametrize("model", SERVED)
def test_configuration(both, model):
    def configuration(client):
        reply = client.get_model_config(model)
        return differences.comparable_configuration(reply["config"] if client.is_grpc else reply)

    theirs, ours = both.each(configuration)
    assert ours == theirs


def test_the_configuration_that_initialize_gets(both):
    def configuration(client):
        (report,) = values(outcome(client, "reporter", {"topic": np.array(["configuration"], object)}))["report"]
        return differences.comparable_configuration(json.loads(report))

    theirs, ours = both.each(configuration)
    assert ours == theirs
    assert ours["parameters"] == {"colour": {"string_value": "green"}}
