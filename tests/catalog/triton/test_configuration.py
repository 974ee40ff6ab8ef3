"""What `instance_group` means on hardware that the other tests may not have."""

import pytest

from service.catalog.triton.configuration import Interpreter
from service.catalog.triton.limits import MOST_CONFIG_BYTES, MOST_FILE_BYTES
from service.core.errors import Invalid, TooLarge
from service.runtime.devices import Device, Discovery, Hardware, Preference

TWO_CARDS = Hardware(1, (Discovery("cuda", "CUDA", Preference.ALWAYS, (Device("cuda", 0), Device("cuda", 1))),))


def read(text, label_file=None):
    return Interpreter(TWO_CARDS, "auto", "auto").read("m", text.encode(), lambda _: label_file)


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ("{kind: KIND_GPU}", {"device": "gpu"}),
        ("{kind: KIND_GPU count: 2}", {"device": "gpu", "gpus": [0, 0, 1, 1]}),
        ("{kind: KIND_GPU gpus: [1]}, {kind: KIND_GPU gpus: 0 count: 2}", {"device": "gpu", "gpus": [1, 0, 0]}),
        ("{count: 2}", {"sessions": 2, "gpus": [0, 0, 1, 1]}),
        ("{kind: KIND_CPU}", {"device": "cpu"}),
        ("{kind: KIND_CPU count: 2}, {kind: KIND_CPU}", {"device": "cpu", "sessions": 3}),
        ("{kind: KIND_CPU count: 3}, {kind: KIND_GPU gpus: 1}", {"sessions": 3, "gpus": [1]}),
    ],
)
def test_instance_groups_become_devices_and_sessions(groups, expected):
    settings = read(f"instance_group [{groups}]").settings
    assert {key: value for key, value in settings.items() if value is not None} == expected


def test_a_queue_of_requests_becomes_one_of_rows():
    configuration = read("max_batch_size: 8 dynamic_batching { default_queue_policy { max_queue_size: 10 } }")
    assert configuration.settings["max_queue_rows"] == 80


def test_an_empty_label_keeps_its_place():
    assert read('output { name: "y" label_filename: "l" }', b"a \n\nc\n\n").triton_config.labels == {
        "y": ["a", "", "c"]
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_labels_are_read_as_editors_save_them(encoding):
    configuration = read('output { name: "y" label_filename: "l" }', "thé\r\n雪\r\n".encode(encoding))
    assert (configuration.triton_config.labels, configuration.warnings) == ({"y": ["thé", "雪"]}, [])


@pytest.mark.parametrize("content", ["a".encode("utf-16-be"), "a".encode("utf-32"), "ab".encode("utf-16")[:-1]])
def test_labels_that_no_client_could_read_are_refused(content):
    with pytest.raises(Invalid, match=r"'l'.*save it as UTF-8"):
        read('output { name: "y" label_filename: "l" }', content)


def test_sizes_are_limited():
    with pytest.raises(TooLarge):
        read("#" * (MOST_CONFIG_BYTES + 1))
    with pytest.raises(TooLarge):
        read('output { name: "y" label_filename: "l" }', b"a" * (MOST_FILE_BYTES + 1))
    with pytest.raises(Invalid, match="zeros"):
        read("sequence_batching { state { initial_state { dims: [100000, 100000] } } }")
    with pytest.raises(Invalid, match="instance_group"):
        read("instance_group { count: 2000000000 }")
