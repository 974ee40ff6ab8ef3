"""The form of a record, as replicas of earlier and later releases see it."""

import json

from service.catalog import changes
from service.store import layout
from service.store.records import Content, ModelRecord, VersionRecord

DIGEST = "a" * 64


def stored(record):
    return json.loads(record.model_dump_json())


def read(**fields):
    return ModelRecord.model_validate_json(json.dumps({"name": "m", **fields}))


def test_the_first_release_finds_only_settings_that_it_understands():
    content = Content(model=DIGEST, runnable=DIGEST)
    version = VersionRecord(content=content, upload="", created="", settings={"batching": "off", "columns": ["a"]})
    record = ModelRecord(name="m", settings={"max_wait_ms": "auto", "provider": "cuda", "threads": "auto"})
    record = changes.set_alias(changes.add_version(record, version), "live", {1: 1})
    document = stored(record)
    assert document["settings"] == {"threads": "auto"}
    assert document["later_settings"] == {"max_wait_ms": "auto", "provider": "cuda"}
    assert document["versions"]["1"]["settings"] == {"batching": "off"}
    assert document["versions"]["1"]["later_settings"] == {"columns": ["a"]}
    assert read(**document) == record


def test_a_value_that_the_first_release_has_set_since_wins():
    record = read(settings={"max_wait_ms": 5}, later_settings={"max_wait_ms": "auto"})
    assert record.settings == {"max_wait_ms": 5}
    assert read(**stored(changes.override(record, {"max_wait_ms": None}))).settings == {}


def test_the_settings_of_a_later_release_are_kept_and_not_used():
    future = {"colour": "red", "device": "tpu"}
    record = read(later_settings=future | {"provider": "cuda"})
    assert record.settings == {"provider": "cuda"}
    assert stored(changes.override(record, {"provider": None}))["later_settings"] == future
    assert stored(changes.override(record, {"device": "cpu"}))["later_settings"] == {
        "colour": "red",
        "provider": "cuda",
    }


def test_a_version_that_uses_nothing_new_has_no_new_field():
    version = stored(VersionRecord(content=Content(model=DIGEST, runnable=DIGEST), upload="", created=""))
    assert version["content"].keys() == {"model", "weights", "samples", "runnable"}
    assert "later_settings" not in version


def test_assets_lie_where_the_first_release_does_not_collect():
    content = Content(model=DIGEST, runnable=DIGEST, assets={"tokenizer.json": "b" * 64})
    assert layout.files(content) == {f"blobs/{DIGEST}", f"assets/{'b' * 64}"}
    for key in layout.files(content):
        spare = f"{layout.spares(key)}/0f"
        assert (layout.original_of(spare), layout.is_file(spare)) == (key, True)
