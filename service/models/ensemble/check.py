"""Checks an ensemble's configuration against its steps' models. It loads nothing."""

from collections.abc import Mapping

from service.codecs.oip.datatypes import DATATYPES
from service.core.errors import Invalid, listing, quote, suggest
from service.core.names import LIVE, Ref
from service.models.calls import MOST_NESTING
from service.models.ensemble.graph import MOST_ENSEMBLE_STEPS, Graph, Step, invalid, steps_of, too_many_steps
from service.models.ensemble.ports import Member, Port, own_port
from service.models.interface import signature_of
from service.schemas.triton_config import TritonConfig

__all__ = ["Member", "check_ensemble"]


def check_ensemble(name: str, triton_config: TritonConfig, members: Mapping[Ref, Member]) -> None:
    """Raises Invalid for the first fault. `members` has its steps' models, and those of the ensembles among them."""
    graph = Graph(triton_config)
    _count_steps([name], graph.steps, members)
    for step in graph.steps:
        _check_step(step, members[step.ref], triton_config.config.get("max_batch_size", 0))
    signature = signature_of(triton_config)
    sources = {spec.name: ("the ensemble's `input`", own_port(spec, triton_config)) for spec in signature.inputs}
    sources |= {tensor: (str(step), members[step.ref].output(own)) for tensor, (step, own) in graph.writers.items()}
    for step in graph.steps:
        for own, tensor in step.inputs.items():
            _check_tensor(tensor, *sources[tensor], str(step), members[step.ref].input(own))
    for spec in signature.outputs:
        _check_tensor(spec.name, *sources[spec.name], "the ensemble's `output`", own_port(spec, triton_config))


def _count_steps(path: list[str], steps: list[Step], members: Mapping[Ref, Member]) -> int:
    """`path` names the ensembles that these steps are in, outermost first."""
    count = len(steps)
    for step in steps:
        if step.ref.name in path:
            cycle = " -> ".join(map(quote, [*path, step.ref.name]))
            raise invalid(f"the ensembles form a cycle: {cycle}", "remove one of those steps")
        if step.ref not in members:
            raise _missing(step, path)
        if inner := steps_of(members[step.ref].triton_config):
            if len(path) == MOST_NESTING:
                raise invalid(f"the ensembles are nested over {MOST_NESTING} deep", "list the inner steps directly")
            count += _count_steps([*path, step.ref.name], inner, members)
        if count > MOST_ENSEMBLE_STEPS:
            raise too_many_steps()
    return count


def _missing(step: Step, path: list[str]) -> Invalid:
    subject = f"{step} of {quote(path[-1])}" if len(path) > 1 else str(step)
    if step.ref.selector == LIVE:
        return invalid(f"{subject} names a model that is not served", "add that model, or correct `model_name`")
    return invalid(
        f"{subject} names version {step.ref.selector} of that model, which is not served",
        "add it, or set `model_version` to -1 for the latest",
    )


def _check_step(step: Step, member: Member, max_batch_size: int) -> None:
    signature = member.signature
    for role, names, known in (
        ("input", step.inputs, signature.input_by_name),
        ("output", step.outputs, signature.output_by_name),
    ):
        for name in names:
            if name not in known:
                raise invalid(f"{step} maps the {role} {quote(name)}, which that model lacks", suggest(name, known))
    if missing := [name for name in member.required if name not in step.inputs]:
        raise invalid(f"{step} lacks required inputs of that model", f"add {listing(missing)} to its `input_map`")
    if 0 < (most := member.triton_config.config.get("max_batch_size", 0)) < max_batch_size:
        raise invalid(
            f"the ensemble's `max_batch_size` is {max_batch_size}, but that of {step} is only {most}",
            "lower the ensemble's, or raise that model's",
        )


def _check_tensor(tensor: str, writer: str, written: Port, reader: str, read: Port) -> None:
    if written.dtype != read.dtype:
        given, wanted = (DATATYPES.get(port.dtype, port.dtype) for port in (written, read))
        field = "data_type"
    elif not written.fits(read):
        given, wanted = (str([n if type(n) is int else -1 for n in port.shape or ()]) for port in (written, read))
        field = "dims"
    else:
        return
    raise invalid(
        f"the tensor {quote(tensor)} is {given} from {writer}, but {wanted} for {reader}",
        f"correct the `{field}` of one of them",
    )
