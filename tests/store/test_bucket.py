"""What only a bucket has: its start, lost replies, collection without locks, and the cache."""

import errno
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from service.errors import StartupError
from service.store import claims, layout
from service.store.garbage import Garbage
from service.store.ledger import Ledger
from service.store.records import ModelRecord
from tests.catalog.uploading import sha256
from tests.store.filling import add_blob, blobs_in, collect, record_of, uploading
from tests.support.s3 import READING_KEYS
from tests.support.server import PATIENCE_SECONDS, wait_until


def ignoring_conditions(method, path, forward):
    status, headers, body = forward()
    return (200, {"ETag": '"0"'}, b"") if status == 412 else (status, headers, body)


def without_conditions(method, path, forward):
    return (501, {}, b"<Error><Code>NotImplemented</Code></Error>") if method == "PUT" else forward()


@pytest.mark.parametrize("fault", [ignoring_conditions, without_conditions])
def test_a_store_that_lacks_conditional_writes_is_refused_and_left_empty(s3, fault):
    s3.relay.intercept = fault
    with pytest.raises(StartupError, match="lacks conditional writes"):
        s3.open()
    assert not s3.names("")


def test_wrong_keys_are_refused_without_being_shown(s3):
    with pytest.raises(StartupError, match="403") as caught:
        s3.open(s3_secret_access_key="a-wrong-secret")
    assert "a-wrong-secret" not in str(caught.value)


def test_a_missing_bucket_is_named(s3):
    s3.relay.intercept = lambda method, *_: (404, {}, b"" if method == "HEAD" else b"<Code>NoSuchBucket</Code>")
    with pytest.raises(StartupError, match=r"NoSuchBucket|does not exist"):
        s3.open()


def test_keys_that_only_read_do_for_a_read_only_server(s3):
    digest = add_blob(s3.open(), b"model")
    with pytest.raises(StartupError, match="403"):
        s3.open(**READING_KEYS)
    hold = s3.open(**READING_KEYS, read_only=True).hold()
    assert hold.fetch(digest).read_bytes() == b"model"


@pytest.mark.parametrize(("key", "complaint"), [("models/a.onnx", "other files"), (layout.MARKER, "newer ortserve")])
def test_a_prefix_that_holds_something_else_is_refused(s3, key, complaint):
    s3.objects.put(key, b'{"format": 2}')
    with pytest.raises(StartupError, match=complaint):
        s3.open()


def test_a_commit_whose_reply_was_lost_is_not_taken_for_another_writers(s3):
    ledger, lost = Ledger(s3.open()), []

    def lose_once(method, path, forward):
        reply = forward()
        if method == "PUT" and path.endswith("/1.json") and not lost:
            lost.append(reply)
            return 500, {}, b""
        return reply

    s3.relay.intercept = lose_once
    assert ledger.commit(ModelRecord(name="m", revision=1))
    assert lost
    assert not ledger.commit(ModelRecord(name="m", revision=1))


def test_an_announcement_that_failed_is_made_later(s3):
    bucket = s3.open()
    ledger = Ledger(bucket)
    s3.relay.intercept = lambda _, path, forward: (403, {}, b"") if path.endswith("/changed") else forward()
    assert ledger.commit(ModelRecord(name="m", revision=1))
    s3.relay.mend()
    assert bucket.read(layout.JOURNAL) is None
    ledger.announce()
    assert bucket.read(layout.JOURNAL).endswith(b" m")


def test_a_bucket_over_its_quota_is_a_full_disk(s3):
    bucket = s3.open()
    s3.relay.intercept = lambda *_: (403, {}, b"<Error><Code>QuotaExceeded</Code></Error>")
    with pytest.raises(OSError, match="full") as caught:
        add_blob(bucket, b"model")
    assert caught.value.errno == errno.ENOSPC


def test_garbage_that_is_uploaded_again_before_the_sweep_begins_is_kept(s3):
    collector, writer = s3.open(), s3.open()
    digest = add_blob(writer, b"model")
    garbage = Garbage(collector, Ledger(collector))

    def find_and_be_overtaken():
        if found := garbage.find():
            with uploading(writer, b"model"):
                Ledger(writer).commit(record_of("m", digest))
        return found

    collector.sweep(find_and_be_overtaken)
    assert blobs_in(writer) == {digest}


def test_an_upload_waits_for_a_delete_of_its_blob_that_is_on_its_way_and_for_no_other(s3):
    collector, writer = s3.open(), s3.open()
    digest = add_blob(writer, b"model")
    deleting, arrive = threading.Event(), threading.Event()

    def delay(method, path, forward):
        if method == "DELETE" and path.endswith(digest):
            deleting.set()
            arrive.wait(PATIENCE_SECONDS)
        return forward()

    def upload():
        with uploading(writer, b"model"):
            assert Ledger(writer).commit(record_of("m", digest), [digest])

    def looks_at_the_sweep():
        return sum(method == "GET" and path.endswith(".sweep") for method, path in s3.relay.requests)

    s3.relay.intercept = delay
    with ThreadPoolExecutor(2) as pool:
        sweeping = pool.submit(collect, collector)
        try:
            assert deleting.wait(PATIENCE_SECONDS)
            other = add_blob(writer, b"other")
            uploaded = pool.submit(upload)
            wait_until(lambda: uploaded.done() or looks_at_the_sweep() > 3, "the upload to end or to wait")
        finally:
            arrive.set()
        sweeping.result()
        uploaded.result()
    assert blobs_in(writer) == {digest, other}


def test_the_notes_of_killed_processes_expire(s3, monkeypatch):
    bucket = s3.open()
    key = layout.blob(add_blob(bucket, b"model"))
    s3.objects.put("claims/killed.write", key.encode())
    assert not collect(bucket)

    s3.objects.put("claims/killed.sweep", key.encode())
    for name in ("CLAIM_SECONDS", "SWEEP_SECONDS"):
        monkeypatch.setattr(claims, name, -1)
    wait_until(
        lambda: add_blob(bucket, b"model") and collect(bucket) and not s3.names("claims"), "the store's clock to move"
    )
    assert not blobs_in(bucket)


def test_the_cache_drops_the_least_recently_used_but_nothing_that_any_process_holds(s3, tmp_path):
    a, b, c, d = (add_blob(s3.open(), letter * 100) for letter in (b"a", b"b", b"c", b"d"))
    first, second = (s3.open(250, cache_dir=tmp_path / "cache") for _ in range(2))

    def cached_after(*digests):
        hold = first.hold()
        assert all(hold.fetch(digest) for digest in digests)
        hold.release()
        return {file.name for file in (tmp_path / "cache/blobs").iterdir()}

    assert cached_after(a) | cached_after(b) | cached_after(a) == {a, b}
    assert cached_after(c) == {a, c}
    held = second.hold()
    held.fetch(a)
    assert cached_after(b, c, d) == {a, d}


def test_a_damaged_copy_in_the_cache_is_fetched_again(s3):
    bucket = s3.open()
    digest, hold = add_blob(bucket, b"model"), bucket.hold()
    hold.fetch(digest).write_bytes(b"medal")
    assert sha256(hold.fetch(digest).read_bytes()) == digest


def test_a_store_is_not_taken_for_a_cache(s3, tmp_path):
    (tmp_path / "blobs").mkdir()
    with pytest.raises(StartupError, match="cache_dir"):
        s3.open(cache_dir=tmp_path)
