"""Triton's load and unload of a model by its name alone, which for an ensemble reach its steps."""

from dataclasses import dataclass

from service.catalog.catalog import Catalog
from service.catalog.model_manager import ModelManager
from service.catalog.triton.ensembles import Ensembles
from service.catalog.triton.left_out import LeftOut
from service.catalog.triton.mirror import Mirror
from service.core.errors import Invalid, ServiceError, quote
from service.models.calls import MOST_NESTING
from service.models.ensemble.graph import step_refs
from service.models.registry import Registry
from service.store.records import ModelRecord


@dataclass(eq=False)
class Control:
    _registry: Registry
    _manager: ModelManager
    _catalog: Catalog
    _mirror: Mirror | None
    _ensembles: Ensembles
    _left_out: LeftOut

    async def load(self, name: str) -> None:
        """Reads the model's folder again, after those of its steps, and returns once its live version answers."""
        await self._load(name, (), set())
        if (record := self._registry.record(name)) is not None and record.repository is not None:
            await self._mark(name, is_requested=True)

    async def open_live(self, name: str) -> None:
        self._manager.states.retry_failed(name)
        _, number = await self._catalog.resolve(name)
        await self._manager.load(name, number)

    async def unload(self, name: str, with_dependents: bool) -> None:
        """Dependents are the repository's models that only this ensemble needs, and that no load has named."""
        await self._mark(name, unloaded=True, is_requested=False)
        steps = self._steps_of(name) if with_dependents else set()
        while steps:
            records = [state.record for state in self._registry if not state.record.unloaded]
            needed = set[str]().union(*(self._steps_of(record.name) for record in records))
            unneeded = [
                record.name
                for record in records
                if record.name in steps - needed and record.repository is not None and not record.is_requested
            ]
            for step in unneeded:
                await self._mark(step, unloaded=True)
            # Unloading a nested ensemble may free its own steps.
            steps = steps.difference(unneeded) if unneeded else set()

    async def _load(self, name: str, callers: tuple[str, ...], done: set[str]) -> None:
        if name in callers:
            raise Invalid("invalid_config", f"the ensemble {quote(name)} is among its own steps; remove the cycle")
        if len(callers) > MOST_NESTING:
            raise Invalid("invalid_config", f"ensembles are nested over {MOST_NESTING} deep; merge some of them")
        if name in done:
            return
        record = await self._manager.refresh(name)
        is_in_repository = record.repository is not None if record.versions else name in await self._left_out.folders()
        if self._mirror is not None and is_in_repository:
            survey = await self._mirror.survey(name)
            for ref in step_refs(survey.configuration.triton_config):
                try:
                    await self._load(ref.name, (*callers, name), done)
                except ServiceError as error:
                    raise error.within(f"the step {quote(ref.name)}:") from None
            await self._mirror.read(name, survey, is_load=True)
        else:
            await self._mark(name, unloaded=False)
        await self.open_live(name)
        done.add(name)

    def _steps_of(self, name: str) -> set[str]:
        state = self._registry.find(name)
        if state is None or state.record.kind != "ensemble":
            return set()
        return {ref.name for n in state.record.versions for ref in self._ensembles.steps(state.triton_config(n))}

    async def _mark(self, name: str, **fields: bool) -> None:
        def transform(record: ModelRecord) -> ModelRecord:
            if not record.versions:
                raise self._registry.no_such_model(name)
            return record.model_copy(update=fields)

        await self._manager.change(name, transform, alters_model=False)
