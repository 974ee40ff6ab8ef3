"""Plans a version's task from its stored files, and checks in the sandbox that a new version's task works."""

import asyncio
import tempfile
from collections.abc import Hashable
from pathlib import Path

from service.catalog.analyses import Analyses, served
from service.codecs.tokenizer import missing_tokenizers
from service.core.errors import Invalid, Unavailable, listing
from service.core.names import LIVE
from service.core.settings import Settings
from service.models.tasks.loaded import LoadedTask, load_task
from service.models.tasks.planning import NO_TASK, plan_task
from service.sandbox.launcher import Sandbox
from service.schemas.analysis import Analysis
from service.schemas.jobs.task import TryTask
from service.schemas.model_folder import TOKENIZER, ModelFolder
from service.schemas.tasks import TASK_SETTINGS, TaskPlan
from service.store.records import Content, ModelRecord, VersionRecord
from service.store.store import Store, is_damage

_MOST_REMEMBERED = 256


class Tasks:
    def __init__(self, store: Store, sandbox: Sandbox, analyses: Analyses) -> None:
        self._store = store
        self._sandbox = sandbox
        self._analyses = analyses
        # Both are cleared when they are full.
        self._plans: dict[Hashable, TaskPlan] = {}
        self._passed: set[Hashable] = set()

    async def plan(self, content: Content, analysis: Analysis, settings: Settings) -> TaskPlan:
        """It loads no tokenizer. A damaged file becomes the plan's problem, so that the version can be described."""
        if not content.assets:
            return plan_task(ModelFolder({}), analysis, settings)
        stated = TASK_SETTINGS & settings.model_fields_set
        key = (_files(content), settings.task, settings.pooling, settings.normalize, stated)
        if (plan := self._plans.get(key)) is None:
            try:
                async with self._store.hold(lasting=False) as blobs:
                    folder = ModelFolder(await blobs.fetch_assets(content))
                    plan = await asyncio.to_thread(plan_task, folder, analysis, settings)
            except Unavailable as error:
                if not is_damage(error):
                    raise
                return TaskPlan(problem=error.within())
            if len(self._plans) >= _MOST_REMEMBERED:
                self._plans.clear()
            self._plans[key] = plan
        return plan

    async def load(self, content: Content, analysis: Analysis, settings: Settings) -> LoadedTask:
        if not content.assets:
            return LoadedTask(await self.plan(content, analysis, settings))
        async with self._store.hold(lasting=False) as blobs:
            files = await blobs.fetch_assets(content)
            return await asyncio.to_thread(
                load_task, await self.plan(content, analysis, settings), files.get(TOKENIZER)
            )

    async def check(self, version: VersionRecord, settings: Settings, before: ModelRecord) -> None:
        """Raises Invalid if a new version's files are at fault, or if its new settings ask for what cannot work."""
        content = version.content
        inherited = [before.versions[number].settings for number in before.aliases.get(LIVE, ())]
        asked = {
            key
            for key, value in version.settings.items()
            if key in TASK_SETTINGS and value != "auto" and all(each.get(key) != value for each in inherited)
        }
        if settings.task == "none" or not (content.assets or asked):
            return
        analysis = await self._analyses.get(content)
        plan = await self.plan(content, analysis, settings)
        if plan.name is None and plan.problem is not None:
            if plan.problem.code != NO_TASK:
                raise plan.problem.within()
            if asked:
                raise plan.problem.within(f"{listing(sorted(asked))} cannot be set so:", code="invalid_setting")
            return
        if plan.name != "embed" and (useless := sorted(asked - {"task"})):
            raise Invalid(
                "invalid_setting", f"the model's task is {plan.name}, and only embed has {listing(useless)}; use auto"
            )
        if (key := (_files(content), plan.name, plan.output)) in self._passed or (plan.text and missing_tokenizers()):
            return
        pixels = analysis.signature.input_by_name.get(plan.input)
        async with self._store.hold() as blobs:
            source = served(content, await blobs.fetch([content.runnable, *content.weights.values()]))
            job = TryTask(
                source, plan, (await blobs.fetch_assets(content)).get(TOKENIZER), pixels.dtype if pixels else None
            )
            with tempfile.TemporaryDirectory(prefix="ortserve-") as scratch:
                await self._sandbox.run(Path(scratch), job)
        if len(self._passed) >= _MOST_REMEMBERED:
            self._passed.clear()
        self._passed.add(key)


def _files(content: Content) -> Hashable:
    return content.runnable, *sorted(content.assets.items())
