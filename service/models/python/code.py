"""Where a Python model's code is, and what its processes are told."""

import json
from pathlib import Path
from typing import NamedTuple

from service.codecs.oip.full_config import full_config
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

    def instance_arguments(self, triton_config: TritonConfig) -> list[dict[str, str]]:
        """Returns the `args` of `initialize` for each instance."""
        config = full_config(self.name, triton_config.config)
        shared = {
            "model_config": json.dumps(config),
            # Even for KIND_GPU, since a model that reads this would otherwise ask for a card that may not be there.
            "model_instance_kind": "CPU",
            "model_instance_device_id": "0",
            "model_repository": str(self.folder),
            "model_version": str(self.version),
            "model_name": self.name,
        }
        return [
            shared | {"model_instance_name": f"{group['name']}_{index}"}
            for group in config["instance_group"]
            for index in range(max(1, group["count"]))
        ]
