"""The rules that hold in a folder and in a bucket alike."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from service.core.errors import Unavailable
from service.store import journal, layout, replies
from service.store.folder import Folder
from service.store.garbage import Garbage
from service.store.ledger import Ledger
from service.store.records import ModelRecord
from tests.catalog.uploading import sha256
from tests.store.filling import add_blob, blobs_in, collect, record_of, uploading


@pytest.fixture(params=["folder", "bucket"])
def replica(request, tmp_path):
    """Opens the same store as one more process would."""
    if request.param == "folder":
        return lambda: Folder(str(tmp_path / "new" / "store"))
    return request.getfixturevalue("s3").open


@pytest.fixture
def backend(replica):
    return replica()


@pytest.fixture
def ledger(backend):
    return Ledger(backend)


@pytest.mark.parametrize("size", [0, 5, 20 * 2**20])
def test_a_blob_is_fetched_under_its_sha256(replica, size):
    content = b"m" * size
    assert add_blob(replica(), content) == sha256(content)
    hold = replica().hold()
    file = hold.fetch(layout.blob(sha256(content)))
    assert (file.name, sha256(file.read_bytes())) == (sha256(content), sha256(content))


def test_a_damaged_or_missing_blob_is_not_given_out_until_it_is_added_again(replica):
    digest = add_blob(replica(), b"model")
    replica().replace(layout.blob(digest), b"medal")
    hold = replica().hold()
    assert hold.fetch(layout.blob(digest)) is hold.fetch(layout.blob(sha256(b"other"))) is None
    add_blob(replica(), b"model")
    assert hold.fetch(layout.blob(digest)).read_bytes() == b"model"


def test_a_revision_is_taken_once_even_long_after(ledger, replica):
    other = Ledger(replica())
    for revision in range(1, 6):
        assert ledger.commit(ModelRecord(name="m", revision=revision, last_version=revision))
        if revision == 1:
            assert other.read("m").last_version == 1
    assert not any(other.commit(ModelRecord(name="m", revision=revision)) for revision in range(1, 6))
    assert other.read("m").last_version == 5


def test_racing_writers_lose_no_change_and_no_announcement(ledger, backend, replica):
    ledger.announce("first")
    before = backend.read(layout.JOURNAL)

    def count_up(writer):
        own, taken = Ledger(replica()), []
        while len(taken) < 8:
            now = own.read("m")
            if own.commit(ModelRecord(name="m", revision=now.revision + 1, last_version=now.last_version + 1)):
                taken.append(now.last_version)
                own.announce(f"{writer}-{len(taken)}")
        while own.has_unannounced:
            own.announce()
        return taken

    with ThreadPoolExecutor(4) as pool:
        assert sorted(number for taken in pool.map(count_up, "abcd") for number in taken) == list(range(32))
    announced = {f"{writer}-{count}" for writer in "abcd" for count in range(1, 9)}
    assert journal.changed_since(before, backend.read(layout.JOURNAL)) == {"m", *announced}


def test_a_record_is_not_written_once_its_new_blob_has_gone(ledger):
    with pytest.raises(FileNotFoundError):
        ledger.commit(record_of("m", sha256(b"gone")), [layout.blob(sha256(b"gone"))])
    assert ledger.read("m").revision == 0


def test_names_that_differ_in_case_get_folders_that_differ_in_more(ledger):
    for name in ("iris", "Iris"):
        ledger.commit(ModelRecord(name=name, revision=1))
    assert len({folder.lower() for folder in ledger.revisions()}) == 2


def test_fields_of_a_later_release_survive_a_change(ledger, backend):
    document = record_of("m", sha256(b"")).model_dump() | {"labels": ["a"]}
    document["versions"][1]["note"] = "b"
    ledger.commit(ModelRecord.model_validate(document))
    ledger.commit(ledger.read("m").model_copy(update={"revision": 2}))
    written = json.loads(backend.read(f"{layout.model_folder('m')}/2.json"))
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
def test_a_damaged_record_is_named_and_keeps_its_files_while_collection_goes_on(ledger, backend, damage):
    digest, other = add_blob(backend, b"model"), add_blob(backend, b"other")
    ledger.commit(record_of("bad", digest))
    ledger.commit(good := record_of("good", other))
    key = f"{layout.model_folder('bad')}/1.json"
    backend.replace(key, damage(backend.read(key).decode()).encode())
    add_blob(backend, b"unused")

    with pytest.raises(Unavailable, match=key):
        ledger.read("bad")
    assert ledger.read("good") == good
    Garbage(backend, collector := Ledger(backend)).collect()
    assert blobs_in(backend) == {digest, other}
    assert list(ledger.damaged.values()) == list(collector.damaged.values()) == [key]


def test_damage_after_a_collection_is_reported_until_the_record_is_restored(ledger, backend):
    ledger.commit(record_of("m", add_blob(backend, b"model")))
    (garbage := Garbage(backend, ledger)).collect()
    whole = backend.read(key := f"{layout.model_folder('m')}/1.json")
    backend.replace(key, b"{")
    with pytest.raises(Unavailable, match=key):
        ledger.read("m")
    garbage.collect()
    assert ledger.damaged
    backend.replace(key, whole)
    garbage.collect()
    assert not ledger.damaged


def test_collection_lists_the_files_of_an_earlier_releases_record(ledger, backend):
    digest = add_blob(backend, b"model")
    ledger.commit(record_of("m", sha256(b"older")))
    key = f"{layout.model_folder('m')}/2.json"
    backend.create(key, record_of("m", digest, revision=2).model_dump_json().encode())
    assert collect(backend)
    assert len(backend.keys("needs")) == 1
    backend.replace(key, b"{")
    add_blob(backend, b"unused")
    collect(backend)
    assert blobs_in(backend) == {digest}


def test_collection_fails_aloud_if_the_list_is_damaged_too_until_the_model_is_deleted(ledger, backend):
    digest = add_blob(backend, b"model")
    ledger.commit(record_of("m", digest))
    assert not ledger.delete_damaged("m")
    (listed,) = backend.keys("needs")
    backend.replace(listed, backend.read(listed).replace(digest.encode(), b"0" * 64))
    backend.replace(key := f"{layout.model_folder('m')}/1.json", b"{")
    with pytest.raises(Unavailable, match=key):
        collect(backend)
    assert blobs_in(backend) == {digest}

    assert ledger.delete_damaged("m")
    assert (ledger.read("m").versions, ledger.read("m").last_version) == ({}, 1)
    assert collect(backend)
    assert not blobs_in(backend)


def test_a_write_to_a_file_since_its_check_is_noticed_and_an_upload_of_it_is_no_write(backend):
    digest, hold = add_blob(backend, b"model"), backend.hold()
    file = hold.fetch(layout.blob(digest))
    add_blob(backend, b"model")
    assert not hold.checks.written()
    file.write_bytes(b"medal")
    assert hold.checks.written() == [digest]


def test_stored_replies_are_bounded_in_number_and_in_age(backend, monkeypatch):
    for key in "abc":
        replies.write(backend, key, replies.StoredReply(request="", time=int(time.time()), status=200))
    monkeypatch.setattr(replies, "MOST_REPLIES", 2)
    collect(backend)
    assert sum(replies.read(backend, key) is not None for key in "abc") == 2
    monkeypatch.setattr(replies, "KEY_SECONDS", -5)
    assert not any(replies.read(backend, key) for key in "abc")
    collect(backend)
    assert not backend.keys("replies")


def test_collection_spares_what_is_in_use_and_what_is_being_uploaded(ledger, backend, replica):
    used = add_blob(backend, b"used")
    ledger.commit(record_of("m", used))
    add_blob(backend, b"unused")
    for folder in ("blobs", "models", "verdicts"):
        backend.replace(f"{folder}/.DS_Store", b"")

    with uploading(replica(), b"new") as new:
        assert not collect(backend)
        assert new in blobs_in(backend)
    assert collect(backend)
    assert blobs_in(backend) == {used, ".DS_Store"}
