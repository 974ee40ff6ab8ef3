"""ortserve run."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer.core import TyperCommand

from service.cli.inputs import NPZ
from service.cli.kept_requests import kept_inputs
from service.cli.options import DEFAULT_URL, AsJson, FileOrRef, Kept, Key, Url, check_kept, connect, names_a_file
from service.cli.running.options import (
    Atol,
    Device,
    Input,
    Rtol,
    Seed,
    State,
    Symbols,
    Turns,
    input_fields,
    is_size,
    pairs,
    read_values,
    state_field,
)
from service.cli.running.views import show_run
from service.cli.saving import put_in_place, scratch_near, write_chunks
from service.cli.terminal import say_json, warn
from service.core.errors import listing, nearest, quote

if TYPE_CHECKING:
    from service.cli.client import Client
    from service.cli.running.local import Saves

_FACT = "NAME=SIZES,DTYPE, such as y=1,10,float32"
_OP_COUNT = "--assert-op-count"


class RunCommand(TyperCommand):
    """typer has no option that takes two words and may be repeated, so the two are joined first."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        joined: list[str] = []
        for word in args:
            if joined[-2:-1] == [_OP_COUNT] and "=" not in joined[-1]:
                joined[-1] += f"={word}"
            else:
                joined.append(word)
        return super().parse_args(ctx, joined)


def run(
    source: FileOrRef,
    inputs: Input = None,
    kept: Kept = None,
    symbols: Symbols = None,
    seed: Seed = 0,
    turns: Turns = None,
    state: State = None,
    device: Device = "cpu",
    dump: Annotated[bool, typer.Option("--dump", help="Print every value of each output.")] = False,
    steps: Annotated[bool, typer.Option("--steps", help="Print each node's inputs and outputs.")] = False,
    profile: Annotated[bool, typer.Option("--profile", help="Print each node's time and device.")] = False,
    save_outputs: Annotated[
        Path | None, typer.Option(metavar="F.npz", dir_okay=False, help="Save the outputs.")
    ] = None,
    save_steps: Annotated[
        Path | None, typer.Option(metavar="F.npz", dir_okay=False, help="Save each node's results.")
    ] = None,
    sane_floats: Annotated[bool, typer.Option("--assert-sane-floats", help="No node makes NaN or infinity.")] = False,
    output_count: Annotated[
        int | None, typer.Option("--assert-output-count", min=0, metavar="N", help="There are this many outputs.")
    ] = None,
    expected: Annotated[
        str | None, typer.Option("--assert-outputs", metavar="F.npz", help="The outputs are these: npz, npy or JSON.")
    ] = None,
    partial: Annotated[bool, typer.Option("--assert-partial", help="The expected outputs may leave some out.")] = False,
    facts: Annotated[
        list[str] | None,
        typer.Option("--assert-output-fact", metavar="NAME=1,10,float32", help="A shape and dtype; may be repeated."),
    ] = None,
    op_counts: Annotated[
        list[str] | None, typer.Option(_OP_COUNT, metavar="OP N", help="So many such nodes; may be repeated.")
    ] = None,
    rtol: Rtol = None,
    atol: Atol = None,
    as_json: AsJson = False,
    url: Url = DEFAULT_URL,
    key: Key = None,
) -> None:
    """Run a model, look at its nodes, and check assertions."""
    is_file = names_a_file(source)
    check_kept(kept, not is_file, bool(inputs or turns))
    named: dict[Literal["outputs", "steps"], Path | None] = {"outputs": save_outputs, "steps": save_steps}
    saves = {kind: path for kind, path in named.items() if path is not None}
    _protect(list(saves.values()), [Path(each) for each in (source, inputs, expected) if each and len(each) < 256])
    assertions: dict[str, Any] = {
        "sane_floats": sane_floats,
        "output_count": output_count,
        "output_facts": {name: _fact(text) for name, text in pairs(facts or (), "--assert-output-fact", _FACT).items()},
        "op_counts": _op_counts(op_counts or []),
        "rtol": rtol,
        "atol": atol,
    }
    if expected is not None:
        assertions["outputs_file"], assertions["outputs"] = read_values(expected, "--assert-outputs")
        if assertions["outputs_file"] is None and assertions["outputs"] is None:
            raise typer.BadParameter(
                "it holds null, so nothing could fail; give outputs", param_hint="--assert-outputs"
            )
        assertions["partial"] = partial
    base = input_fields(inputs, symbols, seed, turns) | {"device": device, "state": state_field(state)}
    if kept:
        # Downloaded once, so that the runs for saved files get the same inputs.
        base |= kept_inputs(connect(url, key), source, kept)
    request: dict[str, Any] = base | {
        "steps": steps,
        "profile": profile,
        "assert": assertions,
        "outputs": None if dump or as_json else [],
    }
    if is_file:
        from service.cli.running.local import run_locally

        content = run_locally([(source, Path(source))], request, saves)
        reply = json.loads(content)
        warn(reply["warnings"])
    else:
        client = connect(url, key)
        answer = client.call("POST", "models", source, "run", content=json.dumps(request))
        content, reply = answer.content, client.document(answer, "ok", "failures")
        _download(client, reply, base, saves)
    if as_json:
        say_json(content)
    else:
        show_run(reply, dump)
    raise typer.Exit(0 if reply["ok"] else 1)


def _protect(targets: list[Path], read: list[Path]) -> None:
    if len({target.resolve() for target in targets}) < len(targets):
        raise typer.BadParameter("--save-outputs and --save-steps name the same file; give each its own")
    for target in targets:
        if target.exists() and any(file.exists() and file.samefile(target) for file in read):
            raise typer.BadParameter(f"{target} is a file that the run reads; save to another")


def _fact(text: str) -> dict[str, Any]:
    from service.core.tensors import NUMPY_DTYPES

    parts = [part.strip(" []") for part in text.split(",")]
    last = parts[-1].lower()
    if not all(parts):
        raise typer.BadParameter(f"{quote(text)} has an empty part; write {_FACT}", param_hint="--assert-output-fact")
    # Any other last word is a named dimension.
    if last not in NUMPY_DTYPES and (match := nearest(last, NUMPY_DTYPES)):
        raise typer.BadParameter(
            f"{quote(parts[-1])} is not a dtype; did you mean {quote(match)}?", param_hint="--assert-output-fact"
        )
    dtype = parts.pop().lower() if last in NUMPY_DTYPES else None
    return {"dtype": dtype, "shape": [int(part) if is_size(part) else None if part == "?" else part for part in parts]}


def _op_counts(texts: list[str]) -> dict[str, int]:
    form = "an operator and a count from 0, such as Conv 2"
    counts = pairs(texts, _OP_COUNT, form)
    if wrong := [count for count in counts.values() if not is_size(count)]:
        raise typer.BadParameter(f"{quote(wrong[0])} is not a count; give {form}", param_hint=_OP_COUNT)
    return {op_type: int(count) for op_type, count in counts.items()}


def _download(client: "Client", reply: dict[str, Any], request: dict[str, Any], saves: "Saves") -> None:
    """Saves each file from another run of the same version, with the same seed."""
    outputs = reply.get("turns", [reply])[0]["summary"]["outputs"]
    skipped = [each["name"] for each in outputs if "(" in (each["dtype"] or "")]
    for kind, target in saves.items():
        wanted = {
            "steps": kind == "steps",
            "outputs": [each["name"] for each in outputs if each["name"] not in skipped],
        }
        route = ("models", f"{reply['model']}:{reply['version']}", "run")
        with client.stream("POST", *route, headers={"Accept": NPZ}, content=json.dumps(request | wanted)) as answer:
            if answer.headers.get("content-type") != NPZ:
                raise client.stranger(answer)
            with scratch_near(target) as scratch:
                put_in_place({target: write_chunks(scratch / kind, answer.iter_bytes())}, overwrite=True)
        warn(each for each in json.loads(answer.headers["x-warnings"]) if each not in reply["warnings"])
        if kind == "outputs" and skipped:
            warn([f"npz cannot hold {listing(skipped)}, so it is not saved"])
