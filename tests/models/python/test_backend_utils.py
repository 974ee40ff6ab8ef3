"""What a model.py sees. The expected values are those that Triton 2.51 gives."""

import json
import logging

import numpy as np
import pytest

from service.core.errors import Invalid, NotFound, TooLarge, Unavailable
from tests.models.python.hosting import PORTS, ask, eventually, hosted, refusal

NUMBERS = ["bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64", "f2", "f4", "f8"]


@hosted
async def test_tensors_of_every_type_and_size_arrive_writable_and_come_back_the_same(hosting):
    model = await hosting.start("""
        def answer(self, request):
            x = x_of(request)
            assert x.flags.writeable and x.flags.aligned
            return reply(x)
    """)
    random = np.random.default_rng(0)
    arrays = [random.integers(0, 100, (3, 5)).astype(dtype) for dtype in NUMBERS]
    arrays += [np.array(2.5), np.zeros((0, 3)), arrays[3].T, arrays[3][0, ::2], random.random((3, 700, 700))]
    arrays += [random.integers(0, 255, size, np.uint8) for size in range(2**16 - 120, 2**16 + 2, 7)]
    for array in arrays:
        np.testing.assert_array_equal(await ask(model, {"x": array}), array, strict=True)


@hosted
async def test_strings_arrive_as_bytes_and_may_leave_in_any_form(hosting):
    model = await hosting.start("""
        def answer(self, request):
            x = x_of(request)
            assert x.dtype == object and all(type(each) is bytes for each in x.flat)
            forms = {"S": np.array([b"ab", b"c"]), "U": np.array(["é"]), "other": np.array([1, None, "é"], object)}
            return reply(forms.get(request.request_id(), x))
    """)
    for sent in ([["né\0", b"\xff\xd8\0"], ["", "x"]], [], ["word"] * 5000):
        assert (await ask(model, {"x": np.array(sent, object)})).tolist() == sent
    for form, expected in {"S": ["ab", "c"], "U": ["é"], "other": ["1", "None", "é"]}.items():
        assert (await ask(model, {"x": np.array([], object)}, id=form)).tolist() == expected


@hosted
async def test_initialize_gets_tritons_arguments_and_siblings_import_without_bytecode(hosting):
    (hosting.folder / "m/1").mkdir(parents=True)
    for file, value in {"1/beside.py": 1, "1/relative.py": 2, "above.py": 3, "1/wire.py": 4}.items():
        (hosting.folder / "m" / file).write_text(f"VALUE = {value}")
    model = await hosting.start(
        """
        def initialize(self, args):
            import above, beside, wire
            from . import relative
            from c_python_backend_utils import Tensor
            config = json.loads(args.pop("model_config"))
            kind = pb.triton_string_to_numpy(pb.get_output_config_by_name(config, "y")["data_type"])
            values = [each.VALUE for each in (beside, relative, above, wire)]
            self.seen = [args, config, values, __name__, pb.get_model_dir(), os.getcwd(), kind.__name__]

        def answer(self, request):
            return report(self.seen)
        """,
        PORTS + 'parameters { key: "k" value { string_value: "v" } }',
    )
    args, config, *rest = json.loads((await ask(model)).item())
    assert args == {
        "model_instance_kind": "CPU",
        "model_instance_name": "m_0",
        "model_instance_device_id": "0",
        "model_repository": str(hosting.folder / "m"),
        "model_version": "1",
        "model_name": "m",
    }
    assert (config["max_batch_size"], config["parameters"]) == (0, {"k": {"string_value": "v"}})
    assert (config["input"][0]["dims"], config["input"][0]["optional"]) == ([-1], False)
    assert rest == [[1, 2, 3, 4], "1.model", str(hosting.folder / "m/1"), str(hosting.folder.cwd()), "float32"]
    assert not list(hosting.folder.rglob("__pycache__"))


@hosted
async def test_a_request_has_its_context_and_execute_may_be_async(hosting):
    model = await hosting.start("""
        async def execute(self, requests):
            import asyncio
            await asyncio.sleep(0)
            (r,) = requests
            absent = pb.get_input_tensor_by_name(r, "absent")
            names = sorted(r.requested_output_names())
            return [report([r.request_id(), r.correlation_id(), r.flags(), r.timeout(), r.parameters(), names, absent])]
    """)
    assert json.loads((await ask(model)).item()) == ["", 0, 0, 0, "{}", ["y"], None]
    context = {"id": "a", "sequence_id": "s", "sequence_end": True, "timeout_microseconds": 7, "parameters": {"a": 1}}
    assert json.loads((await ask(model, **context)).item()) == ["a", "s", 2, 7, '{"a":1}', ["y"], None]


@hosted
async def test_dlpack_works_by_object_and_by_capsule(hosting):
    model = await hosting.start("""
        def answer(self, request):
            tensor = request.inputs()[0]
            assert tensor.is_cpu() and tensor.shape() == [2] and tensor.triton_dtype() == 11
            doubled = pb.Tensor.from_dlpack("z", np.from_dlpack(tensor) * 2)
            doubled.as_numpy().flags.writeable = False
            return pb.InferenceResponse([pb.Tensor.from_dlpack("y", doubled.to_dlpack())])
    """)
    assert (await ask(model, [1, 2])).tolist() == [2, 4]


@hosted
async def test_outputs_are_not_held_to_the_configuration(hosting):
    model = await hosting.start("""
        def answer(self, request):
            return pb.InferenceResponse([pb.Tensor("y", np.ones((2, 2), ">i8")), pb.Tensor("extra", np.ones(1))])
    """)
    np.testing.assert_array_equal(await ask(model), np.ones((2, 2), np.int64), strict=True)
    assert await ask(model, outputs=("left_out", "y")) is None


@hosted
async def test_each_mistake_fails_only_its_request_and_the_log_quotes_no_input(hosting, caplog):
    cases = {
        "int('private')": (Invalid, "ValueError: invalid literal for int() with base 10: 'private'"),
        "pb.InferenceResponse(error=pb.TritonError('no'))": (Invalid, "no"),
        "pb.InferenceResponse([], pb.TritonError('gone', pb.TritonError.NOT_FOUND))": (NotFound, "gone"),
        "pb.InferenceResponse([], pb.TritonError('busy', pb.TritonError.UNAVAILABLE))": (Unavailable, "busy"),
        "pb.InferenceResponse(error=pb.TritonError(chr(0xd800)))": (Invalid, "\\ud800"),
        "None": (Invalid, "gave a NoneType for an InferenceResponse"),
        "pb.Tensor('y', [1])": (Invalid, "needs a numpy array"),
        "reply(1j)": (Invalid, "complex128"),
        "reply(np.zeros(2000))": (TooLarge, "max_output_mb"),
        "reply(np.zeros((2**30, 0)))": (TooLarge, "is empty"),
        "request.get_response_sender()": (Invalid, "`get_response_sender` is for decoupled models"),
        "request.exec(decoupled=True)": (Invalid, "decoupled models"),
        "pb.load_model('m')": (Invalid, "`load_model` is for loading models"),
        "__import__('absent_package')": (Invalid, "install that package"),
    }
    methods = "def answer(self, request): return eval(request.request_id())"
    model = await hosting.start(methods, most_bytes=10_000)
    process = await ask(model, id="reply(os.getpid())")
    for code, (kind, text) in cases.items():
        error = await refusal(ask(model, id=code))
        assert (type(error), text in error.message) == (kind, True), error
    assert await ask(model, id="reply(os.getpid())") == process
    logged = str([record.fields for record in caplog.records])
    assert "model.py" in logged
    assert "private" not in logged


@hosted
async def test_print_and_the_logger_reach_the_log(hosting, caplog):
    caplog.set_level(logging.INFO, "ortserve")
    await hosting.start("""
        def initialize(self, args):
            print("printed é")
            pb.Logger.log_warn("two\\nlines")
            pb.Logger.log_verbose("hidden")
    """)
    await eventually(lambda: len(caplog.records) == 2)
    lines = {(record.levelname, record.fields["model"], record.fields["text"]) for record in caplog.records}
    assert lines == {("INFO", "m", "printed é"), ("WARNING", "m", "two\nlines")}


COMPLETING = """
    @staticmethod
    def auto_complete_config(config):
        assert config.as_dict()["output"] == []
        config.add_input({"name": "x", "data_type": "TYPE_FP32", "dims": (2,)})
        config.add_output({"name": "y", "data_type": "TYPE_STRING", "dims": [1]})
        config.set_max_batch_size(4)
        config.set_dynamic_batching()
        return config
"""


@hosted
async def test_auto_complete_config_adds_to_the_configuration(hosting):
    completed = await hosting.host().complete(*hosting.write(COMPLETING, 'input { name: "x" }'))
    assert completed.pop("input")[0].items() >= {"name": "x", "data_type": "TYPE_FP32", "dims": [2]}.items()
    assert completed == {
        "backend": "python",
        "max_batch_size": 4,
        "dynamic_batching": {},
        "output": [{"name": "y", "data_type": "TYPE_STRING", "dims": [1]}],
    }


@pytest.mark.parametrize("config", ["max_batch_size: 8", 'input { name: "x" dims: 3 }', "sequence_batching {}"])
@hosted
async def test_auto_complete_config_may_not_contradict_the_file(hosting, config):
    assert "config.pbtxt" in (await refusal(hosting.host().complete(*hosting.write(COMPLETING, config)))).message
