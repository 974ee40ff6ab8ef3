"""Downloads a model from the Hugging Face hub into the hub's usual cache. Only the command line does this."""

import importlib.util
import os
import posixpath
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from service.cli.model_files.folder import LocalFolder, choose_model, find_assets, read_folder
from service.cli.terminal import CliError, warn
from service.core.assets import STANDARD_NAMES, ModelFiles
from service.core.errors import StartupError, quote, without_extra

SCHEME = "hf://"

_ADDRESS = re.compile(rf"{SCHEME}((?:\w[\w.-]*/)?\w[\w.-]*)/?(?:@(\w[\w.-]*(?:/\w[\w.-]*)*))?", re.ASCII)
_LISTING_SECONDS = 10


class Repository(NamedTuple):
    address: str
    id: str
    revision: str | None


def parse_address(address: str) -> Repository:
    if (found := _ADDRESS.fullmatch(address)) is None:
        raise StartupError(
            f"{quote(address)} names no repository; write {SCHEME}ORG/REPO or {SCHEME}ORG/REPO@REVISION, "
            "and choose a file in it with --file"
        )
    return Repository(address, found[1], found[2])


def download(repository: Repository, file: str | None) -> ModelFiles:
    """Downloads the model, its weights and its assets, and no other file."""
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import get_context

    from service.sandbox.isolation import end_with_parent

    if importlib.util.find_spec("huggingface_hub") is None:
        raise StartupError(without_extra(f"{SCHEME} needs huggingface_hub", "hub"))
    # The hub's client starts threads, which a server must not have when it forks, and finding weights imports onnx.
    with ProcessPoolExecutor(1, get_context("fork"), initializer=end_with_parent) as child:
        return child.submit(_download_or_explain, repository, file).result()


@dataclass(frozen=True)
class _Snapshot:
    """One commit, so that all files belong together even if the branch moves meanwhile."""

    repository: Repository
    commit: str | None
    paths: list[str]

    @property
    def address(self) -> str:
        return self.repository.address

    def files(self, directory: str) -> list[str]:
        return [path for path in self.paths if (posixpath.dirname(path) or ".") == directory]

    def fetch(self, path: str) -> Path:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(self.repository.id, path, revision=self.commit))


def _download_or_explain(repository: Repository, file: str | None) -> ModelFiles:
    # The client reads these on import.
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # Its warnings would be stray lines in a server's log.
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    try:
        return _download(repository, file)
    except StartupError:
        raise
    # The types of network errors depend on the HTTP library of the client's release.
    except Exception as error:
        if _is_refusal(error):
            remedy = "check its name and revision, and for a private or gated model set HF_TOKEN"
        else:
            remedy = "check the network, HF_ENDPOINT, and that the cache in HF_HOME is writable"
        raise CliError(f"{repository.address} cannot be downloaded ({_first_line(error)}); {remedy}") from None


def _download(repository: Repository, file: str | None) -> ModelFiles:
    from huggingface_hub import model_info, snapshot_download

    from service.cli.model_files.upload import weight_locations

    try:
        info = model_info(repository.id, revision=repository.revision, timeout=_LISTING_SECONDS)
    except Exception as error:
        if _is_refusal(error) or (cached := _from_cache(repository, file)) is None:
            raise
        warn([f"the hub does not answer ({_first_line(error)}), so the cached copy of {repository.address} is used"])
        return cached
    snapshot = _Snapshot(repository, info.sha, [each.rfilename for each in info.siblings or []])
    path = choose_model(snapshot, file)
    # The assets come first, so that a cached model is never without them.
    assets = find_assets(snapshot, path)
    model = snapshot.fetch(path)
    for location in weight_locations(model):
        if (weights := posixpath.normpath(posixpath.join(posixpath.dirname(path), location))) not in snapshot.paths:
            raise StartupError(f"{repository.address} lacks {quote(weights)}, the weights of {quote(path)}")
        snapshot.fetch(weights)
    # This downloads nothing. It notes the revision's commit in the cache, for a later start without the hub.
    snapshot_download(repository.id, revision=repository.revision, allow_patterns=[])
    return ModelFiles(model, assets)


def _from_cache(repository: Repository, file: str | None) -> ModelFiles | None:
    from huggingface_hub import snapshot_download

    try:
        # Another program may have cached only some files. This raises if it knows that an asset is missing.
        folder = snapshot_download(
            repository.id, revision=repository.revision, allow_patterns=list(STANDARD_NAMES), local_files_only=True
        )
        cached = read_folder(LocalFolder(Path(folder)), file)
    except (OSError, StartupError):
        return None
    # A variant, such as a quantized one, may be the only model in the cache.
    return cached if file or cached.model.stem.lower() == "model" else None


def _is_refusal(error: Exception) -> bool:
    from huggingface_hub.errors import HfHubHTTPError

    return isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__
