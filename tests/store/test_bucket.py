"""What only a bucket has: its start, lost replies, collection without locks, and the cache."""

import collections
import errno
import itertools
import types

import pytest

from service.core.errors import StartupError
from service.store import claims, layout, retries
from service.store.garbage import Garbage
from service.store.ledger import Ledger
from service.store.records import ModelRecord
from tests.catalog.uploading import sha256
from tests.store.filling import add_blob, blobs_in, collect, record_of, uploading
from tests.store.s3 import READING_KEYS, slow_down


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
    assert hold.fetch(layout.blob(digest)).read_bytes() == b"model"


@pytest.mark.parametrize(("key", "complaint"), [("models/a.onnx", "other files"), (layout.MARKER, "newer ortserve")])
def test_a_prefix_that_holds_something_else_is_refused(s3, key, complaint):
    s3.objects.put(key, b'{"format": 2}')
    with pytest.raises(StartupError, match=complaint):
        s3.open()


@pytest.mark.parametrize("instead", [(500, {}, b""), (504, {}, b"<html>"), None])
@pytest.mark.parametrize("later_changes", [0, 3])
def test_a_commit_whose_reply_was_lost_is_not_taken_for_another_writers(s3, instead, later_changes):
    ledger, other, lost = Ledger(s3.open()), Ledger(s3.open()), []

    def lose_once(method, path, forward):
        reply = forward()
        if method == "PUT" and path.endswith("/1.json") and not lost:
            lost.append(reply)
            for revision in range(2, 2 + later_changes):
                other.commit(ModelRecord(name="m", revision=revision))
            return instead
        return reply

    s3.relay.intercept = lose_once
    assert ledger.commit(ModelRecord(name="m", revision=1))
    assert lost
    assert not ledger.commit(ModelRecord(name="m", revision=1))


def test_a_commit_that_never_arrived_is_not_taken_for_the_one_that_did(s3):
    ledger, other = Ledger(s3.open()), Ledger(s3.open())

    def overtake(method, path, forward):
        s3.relay.mend()
        other.commit(ModelRecord(name="m", revision=1))

    s3.relay.intercept = overtake
    assert not ledger.commit(ModelRecord(name="m", revision=1))


def test_a_retry_that_collides_with_its_first_attempt_waits_for_it(s3):
    ledger, attempts = Ledger(s3.open()), []

    def collide(method, path, forward):
        if method != "PUT" or not path.endswith("/1.json"):
            return forward()
        attempts.append(forward)
        if len(attempts) < 3:
            return None if len(attempts) == 1 else (409, {}, b"<Code>ConditionalRequestConflict</Code>")
        attempts[0]()
        return forward()

    s3.relay.intercept = collide
    assert ledger.commit(ModelRecord(name="m", revision=1))


def test_a_start_takes_no_lost_reply_for_a_lack_of_conditional_writes(s3):
    puts = itertools.count()

    def lose_every_other(method, path, forward):
        reply = forward()
        return None if method == "PUT" and next(puts) % 2 == 0 else reply

    s3.relay.intercept = lose_every_other
    assert s3.open().read(layout.MARKER) == layout.MARKER_CONTENT


def test_every_kind_of_request_outlasts_slow_down(s3, monkeypatch):
    bucket, now, seen = s3.open(), [0.0], collections.Counter()
    clock = types.SimpleNamespace(monotonic=lambda: now[0] + 1, sleep=lambda seconds: now.append(now.pop() + seconds))
    monkeypatch.setattr(retries, "time", clock)

    def throttle(method, path, forward):
        seen[method, path] += 1
        # obstore itself pauses between the tries of a blob's transfer, by the real clock.
        refusals = 1 if "/blobs/" in path and method in ("GET", "PUT") else 12
        return slow_down(method) if seen[method, path] <= refusals else forward()

    s3.relay.intercept = throttle
    upload_again(bucket, b"model")
    add_blob(bucket, b"unused")
    while not collect(bucket):
        pass
    assert blobs_in(bucket) == {sha256(b"model")}
    assert {method for method, _ in seen} == {"GET", "HEAD", "PUT", "DELETE"}

    s3.relay.intercept, began = lambda method, *_: slow_down(method), now[0]
    bucket.ping()
    s3.relay.requests.clear()
    with pytest.raises(OSError, match="SlowDown"):
        bucket.read("key")
    assert 30 < now[0] - began < 33
    assert len(s3.relay.requests) < 40


def test_a_bucket_at_its_quota_takes_a_delete_and_is_then_collected(s3):
    ledger = Ledger(bucket := s3.open())
    upload_again(bucket, b"model")

    def size():
        return sum(each["size"] for each in s3.objects.list().collect())

    quota, full = size(), (403, {}, b"<Error><Code>QuotaExceeded</Code></Error>")
    s3.relay.intercept = lambda method, _, forward: full if method == "PUT" and size() >= quota else forward()
    assert ledger.commit(ModelRecord(name="m", revision=2, last_version=1))
    quota = size()
    assert collect(bucket)
    assert not blobs_in(bucket)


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


def upload_again(writer, content):
    with uploading(writer, content) as digest:
        assert Ledger(writer).commit(record_of("m", digest), [layout.blob(digest)])


def test_a_frozen_collector_cannot_take_a_blob_that_was_uploaded_again(s3, monkeypatch):
    collector, writer = s3.open(), s3.open()
    digest = add_blob(writer, b"model")
    # However long it is frozen.
    monkeypatch.setattr(claims, "SWEEP_SECONDS", -1, raising=False)
    fetched = []

    def delay(method, path, forward):
        if method != "DELETE" or not path.endswith(f"/blobs/{digest}"):
            return forward()
        s3.relay.mend()
        upload_again(writer, b"model")
        reply = forward()
        fetched.append(s3.open(**READING_KEYS, read_only=True).hold().fetch(layout.blob(digest)).read_bytes())
        return reply

    s3.relay.intercept = delay
    collect(collector)
    assert fetched == [b"model"]
    assert blobs_in(writer) == {digest}
    assert not s3.names("spares") | s3.names("claims")


def test_a_delete_that_arrives_after_its_own_retry_takes_nothing_for_good(s3):
    bucket, late = s3.open(), []
    digest = add_blob(bucket, b"model")

    def hold_back(method, path, forward):
        is_first = method == "DELETE" and path.endswith(digest) and not late
        return late.append(forward) if is_first else forward()

    s3.relay.intercept = hold_back
    collect(bucket)
    assert not blobs_in(bucket)
    add_blob(bucket, b"model")
    upload_again(bucket, b"model")
    assert collect(bucket)
    late[0]()
    assert s3.open().hold().fetch(layout.blob(digest)).read_bytes() == b"model"
    assert (bucket.size(layout.blob(digest)), len(s3.names("spares"))) == (5, 1)
    assert collect(bucket)
    assert blobs_in(bucket) == {digest}

    Ledger(bucket).commit(ModelRecord(name="m", revision=2, last_version=1))
    assert collect(bucket)
    assert not s3.names("blobs") | s3.names("spares")


def test_a_frozen_collector_cannot_take_the_spare_copy_either(s3):
    bucket = s3.open()
    key = layout.blob(digest := add_blob(bucket, b"model"))
    s3.objects.put("claims/first.sweep", key.encode())
    add_blob(bucket, b"model")
    doomed = [key, *bucket.keys("spares")]
    s3.objects.put("claims/second.sweep", "\n".join(doomed).encode())
    upload_again(bucket, b"model")
    for each in doomed:
        s3.objects.delete(each)
    assert s3.open().hold().fetch(layout.blob(digest)).read_bytes() == b"model"


def test_the_claim_of_a_killed_writer_expires(s3, monkeypatch):
    bucket = s3.open()
    s3.objects.put("claims/killed.write", layout.blob(add_blob(bucket, b"model")).encode())
    assert not collect(bucket)
    monkeypatch.setattr(claims, "CLAIM_SECONDS", -1)
    assert collect(bucket)
    assert not blobs_in(bucket) | s3.names("claims")


def test_the_cache_drops_the_least_recently_used_but_nothing_that_any_process_holds(s3, tmp_path):
    a, b, c, d = (add_blob(s3.open(), letter * 100) for letter in (b"a", b"b", b"c", b"d"))
    first, second = (s3.open(250, cache_dir=tmp_path / "cache") for _ in range(2))

    def cached_after(*digests):
        hold = first.hold()
        assert all(hold.fetch(layout.blob(digest)) for digest in digests)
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
    hold.fetch(layout.blob(digest)).write_bytes(b"medal")
    assert sha256(hold.fetch(layout.blob(digest)).read_bytes()) == digest


def test_a_store_is_not_taken_for_a_cache(s3, tmp_path):
    (tmp_path / "blobs").mkdir()
    with pytest.raises(StartupError, match="cache_dir"):
        s3.open(cache_dir=tmp_path)
