import pytest

from service.transport.grpc.hpack import Decoder, HpackError, encode


def test_the_requests_of_rfc_7541_appendix_c4():
    first = {b":method": b"GET", b":scheme": b"http", b":path": b"/", b":authority": b"www.example.com"}
    third = first | {b":scheme": b"https", b":path": b"/index.html", b"custom-key": b"custom-value"}
    blocks = (
        "828684418cf1e3c2e5f23a6ba0ab90f4ff 828684be5886a8eb10649cbf 828785bf408825a849e95ba97d7f8925a849e95bb8e8b4bf"
    )
    decoded = map(Decoder().decode, map(bytes.fromhex, blocks.split()))
    assert list(decoded) == [first, first | {b"cache-control": b"no-cache"}, third]


def test_a_block_that_was_seen_before_follows_the_table():
    decoder, newest = Decoder(), b"\xbe"
    for value in b"aba":
        decoder.decode(b"\x40\x01k\x01%c" % value)
        for _ in range(2):
            decoded = decoder.decode(newest)
            assert decoded == {b"k": bytes([value])}
            decoded.clear()
    decoder.decode(b"\x20")
    with pytest.raises(HpackError):
        decoder.decode(newest)


@pytest.mark.parametrize(("length", "written"), [(126, "7e"), (127, "7f00"), (255, "7f8001"), (1337, "7fba09")])
def test_lengths(length, written):
    block = encode([(b"k", b"v" * length)])
    assert block == b"\x20\x00\x01k" + bytes.fromhex(written) + b"v" * length
    assert Decoder().decode(block) == {b"k": b"v" * length}


@pytest.mark.parametrize(
    "block", ["80", "be", "ff", "ffffffffffff01", "3fe21f", "0405aa", "0481ff", "048118", "0484ffffffff"]
)
def test_a_damaged_block_is_refused(block):
    with pytest.raises(HpackError):
        Decoder().decode(bytes.fromhex(block))
