"""Sorts the files of a load request into model and weights. Their paths are compared, but never opened."""

from collections.abc import Mapping
from pathlib import PurePosixPath

from service.catalog.publisher import Upload
from service.catalog.triton.configuration import CONFIG_FILE, MODEL_FILE, Configuration
from service.core.errors import Invalid, TooLarge, listing, quote
from service.store.staging import Staging

MOST_FILES = 10_000


def stage(staging: Staging, files: Mapping[str, bytes], configuration: Configuration) -> Upload:
    """Stages the model, and as weights all other files but its configuration and labels. It blocks."""
    if len(files) > MOST_FILES:
        raise TooLarge("body_too_large", f"the load has over {MOST_FILES} files; save the weights as one file")
    paths = [path for path in files if path not in {CONFIG_FILE, *configuration.files}]
    model = _model_among(paths, configuration.model_file)
    folder = model.removesuffix(PurePosixPath(model).name)
    staged = {}
    for path in paths:
        file = staging.new_file()
        file.write(files[path])
        staged[path] = file.finish()
    weights = {path.removeprefix(folder): file for path, file in staged.items() if path != model}
    return Upload(staging, staged[model], weights)


def _model_among(paths: list[str], name: str) -> str:
    named = [path for path in paths if {path, path.partition("/")[2]} & {name, f"{name}/{MODEL_FILE}"}]
    candidates = named or [path for path in paths if path.lower().endswith(".onnx")] or paths
    if len(candidates) != 1:
        raise Invalid(
            "invalid_request",
            f"a load makes one version, but the files that may be its model are {listing(candidates)}; "
            f"send one, as {quote(f'file:1/{name}')}",
        )
    return candidates[0]
