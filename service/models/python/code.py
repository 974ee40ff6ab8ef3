"""Where a Python model's code is."""

from pathlib import Path
from typing import NamedTuple

from service.core.errors import Invalid, quote
from service.schemas.triton_config import TritonConfig


class ModelCode(NamedTuple):
    name: str
    version: int
    # The model's folder in the repository, which holds its versions' folders.
    folder: Path

    def file(self, triton_config: TritonConfig) -> str:
        name = triton_config.config.get("default_model_filename", "model.py")
        if not name.endswith(".py") or Path(name).name != name or "." in name[:-3]:
            raise Invalid(
                "invalid_config", f"`default_model_filename` is {quote(name)}; name a file such as 'model.py'"
            )
        return str(self.folder / str(self.version) / name)
