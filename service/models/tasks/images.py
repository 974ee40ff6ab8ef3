"""The task that takes images: classification."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from service.codecs.images import count_pixels, prepare, require_pillow
from service.core.errors import ServiceError, Unavailable
from service.core.tensors import NUMPY_DTYPES, Feeds, Signature, Spec, Tensor
from service.models.tasks.loaded import MOST_PREPARED_IMAGES
from service.models.tasks.scores import CLASS_OUTPUTS, classes
from service.models.tasks.task import Task, require_wanted
from service.runtime.cpus import usable_cpus
from service.scheduling.execution import Answer
from service.scheduling.timeline import waiting
from service.schemas.preprocessing import ImageSteps

_T = TypeVar("_T")

# Decoding takes up to 16 bytes a pixel. Larger images have one thread, so they neither add up nor hold up the others.
_LARGE_PIXELS = 16_000_000
_MOST_DECODING_THREADS = 8
_threads = ThreadPoolExecutor(min(usable_cpus(), _MOST_DECODING_THREADS), "decode")
_thread_for_large = ThreadPoolExecutor(1, "decode-large")

# An image is taken to cost as much as a text with a token for each patch of 16 by 16 pixels.
_PATCH_PIXELS = 256


class ClassifyImage(Task):
    # Each element is the bytes of a file.
    signature = Signature((Spec("images", "string", ("N",)),), CLASS_OUTPUTS)

    async def predict(
        self, feeds: Feeds, outputs: tuple[str, ...], deadline: float, is_gone: Callable[[], bool]
    ) -> Answer:
        files, steps, loop = feeds["images"], self.plan.steps, asyncio.get_running_loop()
        assert steps is not None
        (spec,) = (each for each in self.servable.signature.inputs if each.name == self.plan.input)
        permits = self.servable.task.image_permits
        self.servable.require_room()
        if permits.locked():
            raise Unavailable("queue_full", f"the model has {MOST_PREPARED_IMAGES} images waiting; try again shortly")

        def read(index: int, step: Callable[[bytes, ImageSteps], _T]) -> _T:
            require_wanted(deadline, is_gone)
            try:
                return step(files[index], steps)
            except ServiceError as error:
                raise error.within(f"item {index} of 'images'") from None

        def read_headers() -> list[int]:
            require_pillow()
            return [read(index, count_pixels) for index in range(len(files))]

        # All headers come first, so that a request is refused before any of it is decoded.
        pixels, held = await loop.run_in_executor(_threads, read_headers), set[int]()

        async def feeds_of(index: int) -> Feeds:
            with waiting():
                await permits.acquire()
            held.add(index)
            threads = _thread_for_large if pixels[index] > _LARGE_PIXELS else _threads
            tensor = await loop.run_in_executor(threads, read, index, prepare)
            return {spec.name: tensor[None].astype(NUMPY_DTYPES[spec.dtype], copy=False)}

        def reduce(index: int, row: Tensor) -> Tensor:
            held.remove(index)
            permits.release()
            return row.astype(np.float32)

        sizes = [1 + steps.shape[1] * steps.shape[2] // _PATCH_PIXELS] * len(files)
        try:
            ran = await self.run_rows(range(len(files)), sizes, feeds_of, reduce, deadline, is_gone)
        finally:
            for _ in held:
                permits.release()
        return self.answer(await asyncio.to_thread(classes, self.plan, np.array(ran.outputs)), outputs, ran)
