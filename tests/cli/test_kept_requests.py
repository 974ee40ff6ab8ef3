import json

import numpy as np

from tests.cli.support import misused, printed, refused
from tests.support.models import adding


def test_kept_requests_are_saved_used_and_cleared(server, ortserve, tmp_path):
    server.publish("m", adding(1), keep_requests=5)
    server.outputs("m", [1, 2])
    server.outputs("m", [3])
    assert printed(ortserve("requests", "m")) == "m-recent.npz: 2 requests\n"
    with np.load(file := tmp_path / "m-recent.npz") as arrays:
        assert (arrays["x"].tolist(), file.stat().st_mode & 0o777) == ([1, 2, 3], 0o600)

    ran = json.loads(printed(ortserve("run", "m", "--kept", "recent", "--json")))
    assert [turn["outputs"]["y"] for turn in ran["turns"]] == [[2, 3], [4]]
    (tmp_path / "new.onnxtxt").write_text(adding(2))
    compared = json.loads(ortserve("compare", "new.onnxtxt", "m", "--kept", "recent", "--json").stdout)
    assert compared["outputs"]["y"]["mismatches"] == 3
    (tmp_path / "edits.json").write_text('{"edits": [{"op": "optimize"}]}')
    edited = json.loads(printed(ortserve("edit", "m", "edits.json", "--kept", "recent", "--dry-run", "--json")))
    assert edited["comparison"]["inputs"] == "samples"
    assert "server's version" in misused(ortserve("run", "new.onnxtxt", "--kept", "recent"))

    printed(ortserve("requests", "m", "--clear"))
    assert "kept_requests_not_found" in refused(ortserve("requests", "m"))
