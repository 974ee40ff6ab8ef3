"""Files on the command line, among replicas that restart."""

from functools import partial

import pytest

from service.catalog import changes, startup_history
from service.store.records import Content, ModelRecord, VersionRecord
from tests.catalog.uploading import added, sha256
from tests.support.models import adding
from tests.support.server import wait_until


def test_an_old_file_undoes_no_rollout_unless_that_is_asked_for(start_server, tmp_path):
    (tmp_path / "1.onnx").write_text(adding(1))
    # A file on the command line goes live whatever it breaks.
    (tmp_path / "2.onnx").write_text(adding(2).replace("float", "double"))
    first = start_server("m=1.onnx", keep_versions=1)
    assert "version 2 retypes the input 'x'" in start_server("m=2.onnx", keep_versions=1).log
    restarted = start_server("m=1.onnx", "--read-only")
    assert added(restarted, "m") == (2, 2)
    assert "--republish" in restarted.log
    assert first.http.get("/models/m").json()["versions"] == [2]

    assert added(start_server("m=1.onnx", "--read-only", "--republish"), "m") == (3, 1)
    wait_until(lambda: added(first, "m") == (3, 1), "the other replica to go back too")


def content(name):
    return Content(model=sha256(name), runnable=sha256(name))


@pytest.mark.parametrize(
    ("file", "is_old"), [("older", True), ("live", False), ("staged", False), ("seed", True), ("new", False)]
)
def test_a_record_without_past_seeds_knows_old_files_by_their_versions(file, is_old):
    record = ModelRecord(name="m", seed=content("seed"))
    for name in ("older", "live", "staged"):
        record = changes.add_version(record, VersionRecord(content=content(name), upload="", created=""))
    record = changes.set_alias(record, "live", {2: 1})
    assert bool(startup_history.old_content(record, partial(startup_history.same_model, content(file)), {})) == is_old


@pytest.mark.parametrize(
    ("live", "model", "tokenizer", "is_old"),
    [
        (1, "bare", "a", False),
        (2, "bare", "a", True),
        (2, "folder", "a", True),
        (2, "folder", "b", False),
        (2, "folder", None, True),
        (1, "folder", "a", True),
    ],
)
def test_new_assets_make_a_new_start_up_model_but_undo_no_rollout(live, model, tokenizer, is_old):
    record = ModelRecord(name="m")
    for each in (content("bare"), content("folder").model_copy(update={"assets": {"tokenizer.json": sha256("a")}})):
        record = changes.add_version(record, VersionRecord(content=each, upload="", created=""))
        record = startup_history.with_startup_file(record, each)
    record = changes.set_alias(record, "live", {live: 1})
    assets = {"tokenizer.json": sha256(tokenizer)} if tokenizer else {}
    found = startup_history.old_content(record, partial(startup_history.same_model, content(model)), assets)
    assert bool(found) == is_old
