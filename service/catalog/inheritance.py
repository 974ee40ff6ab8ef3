"""What an upload takes over from the live version."""

from service.catalog import changes
from service.core.columns import columns_misfit
from service.core.names import LIVE
from service.core.settings import Overrides
from service.core.state import fitting
from service.core.tensors import Signature
from service.models.registry import heaviest
from service.store.records import ModelRecord, VersionRecord

_MODEL_FILES = ("config.json", "modules.json")


def with_live_settings(
    record: ModelRecord, version: VersionRecord, stated: Overrides, signature: Signature
) -> VersionRecord:
    """Adds the live version's settings to `version`. `stated` has the upload's own, with None for a default."""
    if LIVE not in record.aliases:
        return version
    live = record.versions[heaviest(record.aliases[LIVE])]
    inherited = dict(live.settings)
    if inherited.get("state"):
        inherited["state"] = fitting(inherited["state"], signature) or None
    if columns_misfit(inherited.get("columns"), signature):
        del inherited["columns"]
    # `force` overrules the proof for one graph only, and could change the answers of another.
    if inherited.get("batching") == "force" and live.content.runnable != version.content.runnable:
        del inherited["batching"]
    # These describe the live version's folder. Stated for another model, `pooling` would be silently wrong.
    if live.content.assets and _configuration(live) != _configuration(version):
        inherited.pop("pooling", None)
    if live.content.assets and not version.content.assets:
        inherited.pop("task", None)
    return version.model_copy(update={"settings": changes.merged(inherited, stated)})


def not_inherited(live: VersionRecord, heir: VersionRecord, stated: Overrides, wants_samples: bool) -> list[str]:
    """Returns warnings about what the upload did not inherit. Lost state is reported with the alias's move."""
    warnings = []
    if live.settings.get("batching") == "force" and "batching" not in heir.settings | stated:
        warnings.append("`batching: force` is not inherited by another model; to keep it, state it again")
    if live.content.assets and not heir.content.assets:
        warnings.append(
            "the live version's tokenizer and configuration were not inherited, so this version takes only `inputs`; "
            "upload the model's folder, or say assets=inherit if they fit this model"
        )
    elif "pooling" in live.settings and "pooling" not in heir.settings | stated:
        warnings.append("`pooling` is not inherited by a model with another configuration; to keep it, state it again")
    if "columns" in live.settings and "columns" not in heir.settings | stated:
        warnings.append("`columns` were not inherited, since they do not fit this model; state its own")
    if wants_samples and live.content.samples is not None and heir.content.samples is None:
        warnings.append("the live version's samples were not inherited, since this model cannot use them")
    return warnings


def _configuration(version: VersionRecord) -> dict[str, str]:
    """The assets that describe the model, as opposed to its tokenizer."""
    return {path: digest for path, digest in version.content.assets.items() if path.split("/")[-1] in _MODEL_FILES}
