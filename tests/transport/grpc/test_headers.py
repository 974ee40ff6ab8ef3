import random

import hpack
import pytest

from service.transport.grpc.frames import ProtocolError
from service.transport.grpc.headers import Decoder, encode


def test_a_repeated_block_means_what_it_does_to_a_decoder_without_a_cache():
    # Two that add to the table, two that resize it, and two that refer to it.
    blocks = [b"\x40\x01k\x01a", b"\x40\x01k\x01b", b"\x20\x3f\x40", b"\x3f\x03", b"\xbe", b"\xbf"]
    chance = random.Random(0)
    for _ in range(300):
        cached, plain = Decoder(), hpack.Decoder()
        for block in [each for each in chance.choices(blocks, [3, 3, 1, 1, 2, 1], k=8) for _ in range(2)]:
            try:
                expected = dict(plain.decode(block, raw=True))
            except hpack.HPACKError:
                with pytest.raises(ProtocolError):
                    cached.decode(block)
                break
            assert cached.decode(block).fields == expected


def test_a_reply_suits_a_client_that_allows_no_table():
    decoder, fields = hpack.Decoder(), [(b"k", b"v" * 300)] * 2
    decoder.max_allowed_table_size = 0
    assert decoder.decode(encode(fields), raw=True) == fields
