import pytest

from service.catalog.triton.configuration import Interpreter
from service.catalog.triton.fields import FIELDS
from service.codecs.oip.config_text import ModelConfig
from service.core.errors import Invalid
from service.runtime.devices import Hardware
from tests.catalog.triton.test_configuration import read


def paths(descriptor, prefix=""):
    for field in descriptor.fields:
        if (path := prefix + field.name) in FIELDS or field.message_type is None:
            yield path
        else:
            yield from paths(field.message_type, f"{path}.")


def test_the_table_decides_every_field_and_no_other():
    assert set(paths(ModelConfig.DESCRIPTOR)) == set(FIELDS)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ('model_repository_agents { agents { name: "decrypt" } }', "model_repository_agents"),
        ('cc_model_filenames { key: "8.0" value: "other.onnx" }', "cc_model_filenames"),
        ('runtime: "libmine.so"', "runtime"),
        ('sequence_batching { control_input { name: "s" control {} } }', "two values"),
        ('batch_input { target_name: "n" data_type: TYPE_INT32 source_input: "x" }', "source_input"),
        ('backend: "python"', "--triton-repository"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(text, named):
    with pytest.raises(Invalid, match=named):
        read(text)


def test_what_changes_no_answer_is_named_in_a_warning():
    configuration = read("""response_cache { enable: true } model_repository_agents {} new: 1
        runtime: "libtriton_onnxruntime.so" optimization { graph { level: 1 } }
        parameters { key: "enable_mem_arena" value { string_value: "0" } }""")
    named = [warning.split("'")[2] for warning in configuration.warnings]
    assert sorted(named) == ["new", "parameters.enable_mem_arena", "response_cache"]
    assert configuration.settings["optimization"] == "extended"


@pytest.mark.parametrize(
    "text",
    [
        'model_repository_agents { agents { name: "checksum" } }',
        'cc_model_filenames { key: "8.0" value: "model.onnx" }',
        'input { name: "x" is_shape_tensor: true }',
        "sequence_batching { iterative_sequence: true }",
    ],
)
def test_a_field_leaves_the_model_out_only_where_answers_could_change(text):
    assert len(read(text).warnings) == 1


def test_files_for_gpus_do_not_matter_without_a_gpu():
    text = b'cc_model_filenames { key: "8.0" value: "other.onnx" }'
    assert "CPU" in Interpreter(Hardware(1), "auto", "auto").read("m", text, bytes).warnings[0]


def test_a_python_model_may_ask_for_a_request_again():
    text = b'backend: "python" sequence_batching { iterative_sequence: true }'
    with pytest.raises(Invalid, match="iterative_sequence"):
        Interpreter(Hardware(1), "auto", "auto").read("m", text, bytes, is_in_repository=True)
