import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from service.errors import StartupError, Unavailable
from service.store.folder import FolderStore
from service.store.records import Content, ModelRecord, VersionRecord
from tests.catalog.uploading import sha256


@pytest.fixture
def store(tmp_path):
    return FolderStore(str(tmp_path / "new" / "store"))


def add_blob(store, content):
    staging = store.stage()
    file = staging.new_file()
    file.write(content)
    digest = file.finish().name
    store.add_blobs(staging, [digest])
    staging.discard()
    return digest


def record_of(name, digest, revision=1):
    version = VersionRecord(content=Content(model=digest, runnable=digest), upload="", created="")
    return ModelRecord(name=name, revision=revision, last_version=1, versions={1: version}, aliases={"live": {1: 1}})


def test_a_blob_is_named_by_its_sha256(store):
    assert add_blob(store, b"model") == sha256(b"model")
    assert store.blob(sha256(b"model")).read_bytes() == b"model"


def test_a_revision_is_taken_once_even_long_after(store):
    for revision in range(1, 6):
        assert store.commit(ModelRecord(name="m", revision=revision, last_version=revision))
    assert not any(store.commit(ModelRecord(name="m", revision=revision)) for revision in range(1, 6))
    assert store.read("m").last_version == 5


def test_racing_writers_lose_no_change(store):
    def count_up(_):
        while True:
            now = store.read("m")
            if store.commit(ModelRecord(name="m", revision=now.revision + 1, last_version=now.last_version + 1)):
                return now.last_version

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(count_up, range(40))) == list(range(40))


def test_every_commit_changes_the_token(store):
    tokens = {store.change_token()}
    for name in "abc":
        store.commit(ModelRecord(name=name, revision=1))
        tokens.add(store.change_token())
    assert len(tokens) == 4


def test_names_that_differ_in_case_get_folders_that_differ_in_more(store):
    for name in ("iris", "Iris"):
        store.commit(ModelRecord(name=name, revision=1))
    assert len({folder.name.lower() for folder in (store.root / "models").iterdir()}) == 2


def test_fields_of_a_later_release_survive_a_change(store):
    document = record_of("m", sha256(b"")).model_dump() | {"labels": ["a"]}
    document["versions"][1]["note"] = "b"
    store.commit(ModelRecord.model_validate(document))
    store.commit(store.read("m").model_copy(update={"revision": 2}))
    written = json.loads(next(store.root.glob("models/*/2.json")).read_text())
    assert (written["labels"], written["versions"]["1"]["note"]) == (["a"], "b")


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[:-20],
        lambda text: text.replace('"format": 1', '"format": 2'),
        lambda text: text.replace('"live"', '"other"'),
        lambda text: text.replace('"1": 1.0', '"7": 1.0'),
        lambda text: text.replace('"last_version": 1', '"last_version": 0'),
        lambda text: text.replace('"runnable": "', '"runnable": "../'),
    ],
)
def test_a_damaged_record_is_named_and_stops_only_collection(store, damage):
    digest = add_blob(store, b"model")
    store.commit(record_of("bad", digest))
    store.commit(good := record_of("good", add_blob(store, b"other")))
    (file,) = store.root.glob("models/bad-*/1.json")
    file.write_text(damage(file.read_text()))

    with pytest.raises(Unavailable, match=file.parent.name):
        store.read("bad")
    records, errors = store.read_all()
    assert (records, len(errors)) == ([good], 1)
    store.collect()
    assert store.blob(digest).exists()


def test_collection_waits_for_writers_and_spares_what_is_in_use(store):
    used, unused = add_blob(store, b"used"), add_blob(store, b"unused")
    store.commit(record_of("m", used))
    active = store.stage()
    (store.root / "staging" / "abandoned").mkdir()
    (store.root / "staging" / "abandoned.draft").touch()
    for folder in ("blobs", "models", "verdicts"):
        (store.root / folder / ".DS_Store").touch()

    with store.hold():
        assert not store.collect()
    assert store.blob(unused).exists()
    assert store.collect()
    assert {file.name for file in (store.root / "blobs").iterdir()} == {used, ".DS_Store"}
    assert list((store.root / "staging").iterdir()) == [active.folder]
    active.discard()


def test_a_folder_with_other_files_is_not_taken_for_a_store(tmp_path):
    (tmp_path / "models").mkdir()
    with pytest.raises(StartupError, match="other files"):
        FolderStore(str(tmp_path))


@pytest.mark.parametrize("marker", ['{"format": 2}', "", "[]"])
def test_another_format_is_refused(tmp_path, marker):
    (tmp_path / "ortserve-store.json").write_text(marker)
    with pytest.raises(StartupError, match="newer ortserve"):
        FolderStore(str(tmp_path))


def test_a_file_is_no_store(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match="--store"):
        FolderStore(str(tmp_path / "file"))
