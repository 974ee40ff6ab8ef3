from service.store.journal import changed_since, extended

# What `changed` holds in the format-1 fixture, and what older releases write.
TOKEN = b"0123456789abcdef" * 2


def test_only_the_models_changed_since_are_named():
    seen = extended(TOKEN, ["a", "b"])
    assert changed_since(seen, seen) == set()
    assert changed_since(seen, extended(seen, ["c", "a"])) == {"a", "c"}
    assert changed_since(TOKEN, seen) == {"a", "b"}


def test_a_reader_that_fell_behind_or_meets_a_bare_token_is_told_so():
    seen = extended(b"", ["a"])
    busy = extended(seen, map(str, range(1000)))
    assert len(busy) < 2**13
    assert changed_since(seen, busy) is None
    assert changed_since(seen, TOKEN) is None
    assert changed_since(seen, extended(TOKEN, ["b"])) is None
