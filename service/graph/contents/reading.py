"""Finds a weight by the names of the graph's view, and reads parts of it, inside the child."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from service.core.errors import Invalid, NotFound, listing, quote
from service.core.tensors import Tensor, widened
from service.graph.contents.statistics import statistics
from service.graph.draft.bridge import dtype_name
from service.graph.draft.draft import Draft
from service.graph.draft.names import Names
from service.graph.sources import read_linked, weights_folder
from service.graph.trace.summaries import element
from service.schemas.jobs.job import Context
from service.schemas.jobs.weight import ReadWeight
from service.schemas.weights import LONGEST_STRING, Weight, WeightQuery

_CHUNK_ELEMENTS = 2**18
# So many elements end on a whole byte, however they are packed.
_ALIGNED_ELEMENTS = 8
_Kind = ir.AttributeType
_DTYPES = {_Kind.FLOAT: np.float32, _Kind.FLOATS: np.float32, _Kind.INT: np.int64, _Kind.INTS: np.int64}


def read_weight(job: ReadWeight, context: Context[Weight]) -> Weight:
    query = job.query
    draft = Draft(read_linked(job.source).model, weights_folder(context.scratch, job.source))
    context.begin("reading the weight")
    try:
        tensor = _find(draft.names, query)
    except Invalid as error:
        raise error.within(kind=NotFound, code="weight_not_found") from None
    size, read = tensor.size, _reader(tensor)
    if query.offset >= max(size, 1):
        raise Invalid("invalid_request", f"{quote(query.name)} has {size} elements; give an `offset` below that")

    def chunks() -> Iterator[Tensor]:
        return (read(start, min(start + _CHUNK_ELEMENTS, size)) for start in range(0, size, _CHUNK_ELEMENTS))

    page = read(query.offset, min(query.offset + query.limit, size))
    return Weight(
        dtype=dtype_name(tensor.dtype),
        shape=list(tensor.shape.numpy()),
        elements=size,
        statistics=statistics(chunks) if query.statistics and page.dtype.kind in "biuf" else None,
        offset=query.offset,
        values=[_shown(item) for item in page],
    )


def _find(names: Names, query: WeightQuery) -> ir.TensorProtocol:
    if query.attribute is not None:
        attributes = names.node(query.name).attributes
        if query.attribute not in attributes:
            raise _absent(
                f"{quote(query.name)} has no attribute {quote(query.attribute)}; it has {listing(attributes)}"
            )
        return _tensor_in(attributes[query.attribute])
    value = _value(names, query)
    if value.is_initializer() and value.const_value is not None:
        return value.const_value
    node = value.producer()
    if node is None or (node.domain, node.op_type) != ("", "Constant"):
        raise _absent(f"{quote(query.name)} is no weight or constant; trace a run to see its values")
    return _tensor_in(next(iter(node.attributes.values())))


def _value(names: Names, query: WeightQuery) -> ir.Value:
    found = names.values(query.name)
    if not found:
        raise names.no_such_value(query.name)
    homes = [names.home(value) for value in found]
    if query.graph is not None:
        wanted = names.visible(query.name, names.body(query.graph))
    else:
        # The main graph's own value comes first, and its name needs no body.
        wanted = found[0] if len(found) == 1 or len(names.scopes(homes[0])) == 1 else None
    if wanted is None:
        paths = listing(names.path(home) for home in homes)
        raise _absent(f"{quote(query.name)} is in {paths}; give one of those as `graph`")
    return wanted


def _tensor_in(attribute: ir.Attr) -> ir.TensorProtocol:
    if attribute.type == _Kind.TENSOR:
        return attribute.as_tensor()
    if attribute.type in _DTYPES:
        return ir.Tensor(np.array(attribute.value, _DTYPES[attribute.type]))
    if attribute.type in (_Kind.STRING, _Kind.STRINGS):
        texts = np.array(attribute.value, object)
        return ir.StringTensor(texts, shape=ir.Shape(texts.shape))
    raise _absent(f"the attribute {quote(attribute.name)} holds no tensor or list; name one that does")


def _absent(message: str) -> NotFound:
    return NotFound("weight_not_found", message)


def _reader(tensor: ir.TensorProtocol) -> Callable[[int, int], Tensor]:
    """Returns a function that gives the elements from one offset up to another, in one of numpy's own types."""
    if isinstance(tensor, ir.ExternalTensor):
        return partial(_read_external, tensor)
    flat = tensor.numpy().ravel()
    return lambda start, stop: widened(flat[start:stop])


def _read_external(tensor: ir.ExternalTensor, start: int, stop: int) -> Tensor:
    """Maps and unpacks only this part, so that memory does not grow with the weight."""
    first, last = start - start % _ALIGNED_ELEMENTS, min(stop + -stop % _ALIGNED_ELEMENTS, tensor.size)
    offset = (tensor.offset or 0) + first * tensor.dtype.bitwidth // 8
    part = ir.ExternalTensor(
        tensor.location, offset, None, tensor.dtype, shape=ir.Shape([last - first]), name="", base_dir=tensor.base_dir
    )
    return widened(part.numpy()[start - first : stop - first])


def _shown(item: Any) -> Any:
    return element(item.decode(errors="replace") if isinstance(item, bytes) else item, LONGEST_STRING)
