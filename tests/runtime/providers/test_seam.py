import re

from tests.support.server import ROOT

VENDORS = re.compile(r"cuda|cudnn|cublas|nvidia|nvml|tensorrt|vulkan", re.IGNORECASE)
# Released names: two fields of /devices, the part of Triton's protocol that is refused, and two fields of its
# configuration.
RELEASED = re.compile(
    r'.*cuda_(available|problem|shared_memory).*|\("System", "Cuda"\)|"priority cuda |"cudnn_conv_algo_search '
)


def test_nothing_outside_the_providers_names_a_vendor():
    files = [file for file in (ROOT / "service").rglob("*.py") if "providers" not in file.parts]
    assert len(files) > 100
    assert [file.name for file in files if VENDORS.search(RELEASED.sub("", file.read_text()))] == []
