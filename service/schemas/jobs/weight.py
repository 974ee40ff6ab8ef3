"""The job that reads one weight."""

from dataclasses import dataclass

from service.schemas.jobs.job import Job, Source
from service.schemas.weights import Weight, WeightQuery


@dataclass
class ReadWeight(Job[Weight]):
    function = "service.graph.contents.reading:read_weight"
    queue = "runs"
    is_background = True

    source: Source
    query: WeightQuery
