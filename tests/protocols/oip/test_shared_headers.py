"""A request gets the same reply or error from a cached header, and in an inline batch, as when it is the first."""

import copy
import json
import math
import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from service.codecs.oip.datatypes import DATATYPES
from service.codecs.oip.header_cache import HeaderCache
from service.codecs.oip.schema import message
from service.core.errors import ServiceError
from service.core.tensors import NUMPY_DTYPES, Signature, Spec
from service.protocols.oip.route import InferRoute
from service.scheduling.execution import Answer
from service.scheduling.rows import RowsMismatch
from service.schemas.triton_config import TritonConfig
from service.transport.grpc import codec
from service.transport.grpc.infer import GrpcPrediction, StreamPrediction

NAMES = ["b", 'a%s"],[']
IDS = ["7", "%b", 'null"\0', "é"]
ODD_VALUES = [None, True, 1.0, 1.5, -1, 300, 2**70, 1e300, math.nan, "NaN", "", "\ud800", [], [1], [[1]], {}]


class Model:
    """Returns its inputs, and perhaps a classifier's maps."""

    def __init__(self, chance):
        self.dtypes = {name: chance.choice(list(DATATYPES)) for name in NAMES[: chance.randint(1, 2)]}
        self.row_shape = chance.choice([[], [1], [3], [2, 2], [0]])
        specs = tuple(Spec(name, dtype, ("N", *self.row_shape)) for name, dtype in self.dtypes.items())
        maps = (Spec("maps", "seq(map(int64,float32))", None, classes=(4, 2)),) * chance.randint(0, 1)
        self.signature, self.config = Signature(specs, specs + maps), TritonConfig()
        if chance.random() < 0.3:
            flat = [math.prod(self.row_shape)]
            ports = [{"name": name, "dims": flat, "reshape": {"shape": self.row_shape}} for name in self.dtypes]
            self.config, self.row_shape = TritonConfig({"max_batch_size": 8, "input": ports, "output": ports}), flat

    def triton_config(self, name, version):
        return self.config

    def run(self, feeds, names):
        maps = [{2: len(repr(row)), 4: 0.5} for row in feeds["b"].tolist()]
        return Answer([(feeds | {"maps": maps})[name] for name in names], ("cpu",))


def values(chance, dtype, shape):
    pool = {"string": ["", "a", "],["], "bool": [True, False]}.get(dtype, [0, 1, 7, 100])
    if "float" in dtype:
        pool = [0.1, -2.5, 3] + [math.inf] * (chance.random() < 0.05)
    return np.array(chance.choices(pool, k=math.prod(shape)), NUMPY_DTYPES[dtype]).reshape(shape)


def as_raw(array):
    if array.dtype.hasobject:
        return b"".join(len(text).to_bytes(4, "little") + text.encode() for text in array.flat)
    return array.tobytes()


def spoil(chance, fields):
    """Replaces, repeats or removes one value, at any depth."""
    holder, key = fields, chance.choice(list(fields))
    while isinstance(holder[key], dict | list) and holder[key] and chance.random() < 0.85:
        holder = holder[key]
        key = chance.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
    if (kind := chance.random()) < 0.15:
        del holder[key]
    elif kind < 0.3 and isinstance(holder, list):
        holder.append(holder[key])
    elif kind < 0.5 and type(holder[key]) is int:
        holder[key] = float(holder[key])
    else:
        holder[key] = chance.choice(ODD_VALUES)


def random_requests(chance, model, form):
    """Yields fields and raw contents. Most differ only in their values and their ids."""
    usual_rows, has_ids, is_nested = chance.choice([1, 1, 2]), chance.random() < 0.5, chance.random() < 0.3
    common = {}
    if chance.random() < 0.5:
        wanted = chance.sample(model.signature.output_names, chance.randint(1, len(model.signature.outputs)))
        common["outputs"] = [{"name": name} for name in wanted]
    if form in ("json", "binary"):
        common["parameters"] = {"binary_data_output": chance.random() < 0.5}
        for output in common.get("outputs", [])[:1]:
            output["parameters"] = {"binary_data": chance.random() < 0.5}
    for _ in range(12):
        shape = [usual_rows if chance.random() < 0.95 else chance.choice([0, 3]), *model.row_shape]
        fields = copy.deepcopy(common) | {"inputs": []} | ({"id": chance.choice(IDS)} if has_ids else {})
        raw = []
        for name, dtype in model.dtypes.items():
            array, entry = values(chance, dtype, shape), {"name": name, "datatype": DATATYPES[dtype], "shape": shape[:]}
            if form == "json":
                entry["data"] = (array if is_nested else array.ravel()).tolist()
            else:
                raw.append(as_raw(array))
            if form == "binary":
                entry["parameters"] = {"binary_data_size": len(raw[-1])}
            fields["inputs"].append(entry)
        if chance.random() < 0.15:
            if raw and (form != "binary" or chance.random() < 0.3):
                raw[-1:] = chance.choice([[], [raw[-1][1:]], [raw[-1] + bytes(8)], [raw[-1], b""]])
            else:
                spoil(chance, fields)
        yield fields, raw


def new_parser(model, form):
    route, reader = InferRoute(None, None, 2**20, model), codec.RequestReader()

    def parse(fields, raw):
        call = SimpleNamespace(model="m", version=1)
        if form in ("unary", "stream"):
            sent = message("ModelInferRequest")(model_name="m", raw_input_contents=raw, **fields)
            return (GrpcPrediction if form == "unary" else StreamPrediction)(call, reader.read(sent), 100, model)
        text = json.dumps(fields).encode()
        headers = {b"inference-header-content-length": b"%d" % len(text)} if raw else {}
        call.head, call.body = SimpleNamespace(path="/v2/models/m/infer", headers=headers), text + b"".join(raw)
        return route.parse(call)

    return parse


def comparable(reply, form):
    # The order of a protobuf map's entries is not fixed.
    kind = {"unary": "ModelInferResponse", "stream": "ModelStreamInferResponse"}.get(form)
    return reply if kind is None else message(kind).FromString(reply)


def alone(model, form, parse, request):
    try:
        prediction, signature = parse(*request), model.signature
        names = prediction.output_names(signature)
        answer = model.run(prediction.feeds(signature), names)
        return comparable(prediction.encode(signature, names, answer, None), form)
    except ServiceError as error:
        return error.code, error.message


def together(model, form, parse, requests):
    """None where `Inference` would handle each alone."""
    try:
        batch, signature = [parse(*request) for request in requests], model.signature
        if len({prediction.batch_key for prediction in batch}) > 1:
            return None
        names = batch[0].output_names(signature)
        feeds, sizes = batch[0].stacked_feeds(batch, signature)
        replies = batch[0].encode_each(batch, signature, names, model.run(feeds, names), sizes)
    except (ServiceError, RowsMismatch):
        return None
    return [comparable(reply, form) for reply in replies]


@pytest.mark.parametrize("form", ["json", "binary", "unary", "stream"])
def test_a_cached_header_and_a_batch_change_no_reply(form):
    seen = Counter()
    for seed in range(150):
        model = Model(chance := random.Random(seed))
        requests, parse = list(random_requests(chance, model, form)), new_parser(model, form)
        expected = [alone(model, form, new_parser(model, form), request) for request in requests]
        assert [alone(model, form, parse, request) for request in requests] == expected, seed
        for start in range(0, len(requests), 3):
            if (replies := together(model, form, parse, requests[start : start + 3])) is not None:
                assert replies == expected[start : start + 3], seed
                seen["batches"] += 1
        seen["errors"] += sum(type(outcome) is tuple for outcome in expected)
    assert min(seen["batches"], seen["errors"]) > 100, seen


def test_a_header_is_checked_again_for_another_version_or_configuration():
    model = SimpleNamespace(triton_config=lambda *_: config)
    parse = new_parser(model, "json")
    fields = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}]}
    config, free, narrow = TritonConfig(), *(Signature((Spec("x", "float32", ("N", n)),), ()) for n in (None, 1))
    assert parse(fields, []).feeds(free)["x"].shape == (1, 2)
    with pytest.raises(ServiceError, match="shape"):
        parse(fields, []).feeds(narrow)
    config = TritonConfig({"input": [{"name": "x", "dims": [1, 2], "reshape": {"shape": [2, 1]}}]})
    assert parse(fields, []).feeds(free)["x"].shape == (2, 1)


def test_the_cache_is_bounded():
    cache = HeaderCache()
    for key in range(10_000):
        cache.remember(key, 1000, "header")
    cache.remember("long", 100_000, "header")
    assert (len(cache) < 300, 9999 in cache, "long" in cache) == (True, True, False)
