import pytest

from service.catalog.triton.fields import FIELDS
from service.codecs.oip.config_text import ModelConfig
from service.core.errors import Invalid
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
        ('input { name: "x" is_shape_tensor: true }', "input.is_shape_tensor"),
        ("sequence_batching { iterative_sequence: true }", "iterative_sequence"),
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
