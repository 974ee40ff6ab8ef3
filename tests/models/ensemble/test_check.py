"""What is wrong with an ensemble is said at its load."""

import pytest

from service.core.errors import Invalid
from service.models.calls import triton_ref
from service.models.ensemble.check import Member, check_ensemble
from service.models.interface import signature_of
from tests.models.ensemble.models import configured
from tests.support.ensembles import chain, ensemble, port, ports, step


def check(text, **others):
    configs = {"a": ports(), "two": ports("x z")} | others
    members = {}
    for name, config in configs.items():
        triton_config = configured(config if "platform" in config else 'backend: "python"' + config)
        members[triton_ref(name, -1)] = Member(signature_of(triton_config), triton_config)
    check_ensemble("e", configured(text), members)


def nested(depth, width=1):
    """The ensembles under `e`, each of which runs the next so many times."""
    return {f"n{level}": chain(*[f"n{level + 1}" if level + 1 < depth else "a"] * width) for level in range(1, depth)}


@pytest.mark.parametrize(
    ("text", "others", "said"),
    [
        (ensemble(ports()), {}, "needs `input`, `output`, and a `step`"),
        (ensemble(ports(), step("a", "x=x", "")), {}, "step 1 ('a') is incomplete"),
        (chain("a", "lost"), {}, "step 2 ('lost') names a model that is not served"),
        (ensemble(ports(), step("a", "x=x", "y=y", 3)), {}, "names version 3 of that model"),
        (chain("inner"), {"inner": chain("lost")}, "step 1 ('lost') of 'inner' names a model"),
        (ensemble(ports(), step("a", "x=xx", "y=y")), {}, "tensor 'xx', which is no input and which no step writes"),
        (ensemble(ports(), step("a", "x=x", "y=t")), {}, "the ensemble's `output` needs the tensor 'y'"),
        (ensemble(ports(), *[step("a", "x=x", "y=y")] * 2), {}, "twice, by step 1 ('a') and by step 2 ('a')"),
        (ensemble(ports(), step("a", "x=x", "y=x")), {}, "'x' is written twice, by the ensemble's `input`"),
        (ensemble(ports(), step("two", "x=x z=t", "y=y"), step("a", "x=y", "y=t")), {}, "the steps form a cycle: step"),
        (ensemble(ports(), step("two", "x=x z=y", "y=y")), {}, "cycle: step 1 ('two') -> step 1 ('two')"),
        (chain("e"), {}, "the ensembles form a cycle: 'e' -> 'e'"),
        (chain("b"), {"b": chain("c"), "c": chain("b")}, "cycle: 'e' -> 'b' -> 'c' -> 'b'"),
        (chain("a", own_ports=ports("x spare")), {}, "no step or output uses 'spare'"),
        (ensemble(ports(), step("a", "xs=x", "y=y")), {}, "the input 'xs', which that model lacks; did you mean 'x'?"),
        (ensemble(ports(), step("a", "x=x", "out=y")), {}, "maps the output 'out', which that model lacks"),
        (chain("two"), {}, "add 'z' to its `input_map`"),
        (chain("a", "b"), {"b": ports(data_type="INT64")}, "'t1' is FP32 from step 1 ('a'), but INT64 for step 2"),
        (chain("b", "c"), {"b": ports(dims=[3]), "c": ports(dims=[4])}, "is [3] from step 1 ('b'), but [4] for step 2"),
        (chain("b"), {"b": ports(dims=[2, 2])}, "'x' is [-1] from the ensemble's `input`, but [2, 2] for step 1"),
        (chain("b", own_ports=ports(rows=8)), {"b": ports(rows=4)}, "is 8, but that of step 1 ('b') is only 4"),
        (chain(*["a"] * 257), {}, "over 256 steps"),
        (chain("n1"), nested(8, 200), "over 256 steps"),
        (chain("n1"), nested(9), "nested over 8 deep"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) and "platform" not in value else "",
)
def test_a_fault_is_named(text, others, said):
    with pytest.raises(Invalid) as refused:
        check(text, **others)
    assert refused.value.code == "invalid_config"
    assert said in refused.value.message


@pytest.mark.parametrize(
    ("text", "others"),
    [
        (chain(*["a"] * 256), {}),
        (chain("n1"), nested(8)),
        (chain("b"), {"b": ports() + port("input", "z", more="optional: true")}),
        (chain("b", own_ports=ports(dims=[2], rows=8)), {"b": ports(dims=[-1, 2])}),
        (chain("b", own_ports=ports(dims=[2])), {"b": ports(dims=[2], rows=8)}),
        (
            chain("a", own_ports="\n" + port("input", "x", [2, 3], more="reshape { shape: 6 }") + port("output", "y")),
            {},
        ),
    ],
    ids=["most steps", "deepest", "optional input", "step without batches", "step with batches", "reshape"],
)
def test_what_triton_loads_passes(text, others):
    assert check(text, **others) is None
