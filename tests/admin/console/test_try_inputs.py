"""Try with texts, images, tables and arrays."""

import csv
import io
import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.admin.console.test_try import answers_of_the_snippets
from tests.models.tasks import test_images
from tests.support import text
from tests.support.models import adding, bare_session, onnx_text
from tests.support.pictures import saved

ADMIN, PREDICT = "the-admin-key", "the-predict-key"
AWKWARD = """it's "$(touch ran)" `a` \\ <b>猫\n!cat"""
CHURN = onnx_text("""g (float[N,1] age, float[N,1] debt) => (int64[N] label, seq(map(int64, float[])) probability) {
    [join] x = Concat <axis = 1> (age, debt) p = Softmax (x) label = ArgMax <axis = 1, keepdims = 0> (p)
    probability = ai.onnx.ml.ZipMap <classlabels_int64s = [0, 1]> (p) }""")


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(axis=-1, keepdims=True)


def choose(console, file):
    with console.page.expect_file_chooser() as chooser:
        console.side.get_by_role("button", name="Choose").click()
    chooser.value.set_files(file)
    expect(console.side).to_contain_text(file.name)


def kind(console, name):
    return console.page.get_by_role("radio", name=name)


def ranked(console):
    """The labels on show, and the lengths of their bars."""
    entries = console.region("Result").locator("ol li")
    expect(entries.first).to_be_visible()
    pairs = entries.evaluate_all("(all) => all.map((li) => [li.firstChild.lastChild.data, li.lastChild.value])")
    return [label for label, _ in pairs], [score for _, score in pairs]


def test_texts_are_classified_ranked_embedded_and_traced(console, server, tmp_path):
    page, result, labels = console.page, console.region("Result"), np.array(["low", "mid", "<i>high"])
    text.publish(server, "mood", classifier := text.model("logits", 3), text.classifier_files(*labels))
    expect(kind(console.open("models/mood/1/try"), "Text")).to_be_checked()
    page.get_by_label("Text 1", exact=True).fill(AWKWARD)
    console.press("Add a text")
    page.keyboard.insert_text("dogs ran far")
    page.reload()
    console.press("Predict")
    scores = softmax(np.array(text.bare_outputs(classifier, [AWKWARD, "dogs ran far"])))
    order = np.argsort(-scores)
    assert ranked(console) == (list(labels[order].flat), pytest.approx(-np.sort(-scores).ravel(), abs=1e-5))
    expect(result).to_contain_text("Text 1 was truncated")
    direct = server.http.post("/predict", json={"model": "mood", "text": [AWKWARD, "dogs ran far"]}).json()["outputs"]
    assert (answers_of_the_snippets(console, tmp_path), list(tmp_path.iterdir())) == ([direct] * 2, [])

    console.press("Trace")
    expect(result).to_contain_text(re.compile("all finite.*the first text only"))
    console.find("input_ids")
    ids = text.encode(AWKWARD).ids
    expect(console.region("Selection")).to_contain_text(
        f"int64 [1, {len(ids)}], from {min(ids)} to {max(ids)}{ids[:6]}"
    )
    console.press("Remove text 2")
    expect(result).to_be_empty()
    expect(console.region("Selection")).not_to_contain_text("In the trace")
    kind(console, "Image").check()
    expect(console.side).to_contain_text("takes no image, since its task is classify")
    expect(page.get_by_role("button", name="Predict")).to_be_disabled()

    text.publish(server, "ranker", ranker := text.model("logits", 1), text.classifier_files("score"))
    console.open("models/ranker/1/try").page.get_by_label("Query").fill("cat")
    documents = np.array(["the dog ran", "a cat sat", "far"])
    for document in documents:
        console.drop("document.txt", document)
        expect(page.get_by_label("curl", exact=True)).to_contain_text(document)
    console.press("Predict")
    logits = np.ravel(text.bare_outputs(ranker, [("cat", str(document)) for document in documents]))
    expected = 1 / (1 + np.exp(np.sort(-logits)))
    assert ranked(console) == (list(documents[np.argsort(-logits)]), pytest.approx(expected, abs=1e-5))

    text.publish(server, "embedder", text.model(), text.sentence_files("Normalize"))
    console.open("models/embedder/1/try").page.get_by_label("Text 1").fill("the cat")
    console.press("Predict")
    expect(result).to_contain_text(f"An embedding of {text.WIDTH} values, with the norm 1")
    shown = result.locator("pre").first.text_content().split(", ")[:4]
    assert np.float64(shown) == pytest.approx(text.unit_means(["the cat"])[0, :4], abs=1e-3)

    server.publish("echo", onnx_text("g (string[N,1] s) => (string[N,1] label) { label = Identity (s) }"))
    console.open("models/echo/1/try")
    expect(page.get_by_label("curl", exact=True)).to_contain_text("echo:1")
    page.get_by_label("Text 1").fill(AWKWARD)
    console.press("Predict")
    expect(result.locator(".label")).to_have_text(AWKWARD)


def test_files_are_scored_with_the_predict_key_on_a_read_only_server(start_server, console_of, tmp_path):
    writer = start_server()
    writer.publish("churn", CHURN)
    assert test_images.upload(writer, "colours").status_code == 201
    server = start_server(admin_key=ADMIN, predict_key=PREDICT, read_only=True)
    console = console_of(server.url).open("models/churn/1/try")
    console.confirm("Use this key", Key=PREDICT)
    page, result = console.page, console.region("Result")
    expect(kind(console, "Table")).to_be_checked()

    console.drop("model.onnx", "")
    expect(console.side.get_by_role("alert")).to_contain_text("Try cannot read model.onnx")
    expect(console.dialog).to_have_count(0)
    rows = np.float32([[index % 4, 1.5] for index in range(25)])
    lines = "".join(f"1,5;{age:.0f}\r\n" for age, _ in rows)
    (table := tmp_path / 'it\'s $(a) "b".CSV').write_text(f"Debt;Age\r\n{lines}")
    console.drop(table.name, table.read_text())
    console.press("Predict")
    expect(result).to_contain_text("The first 20 of 25 rows")
    expect(result.get_by_role("row").nth(4).get_by_role("cell")).to_have_text(["4", "0", "0.8176", "0.1824"])
    expect(page.get_by_role("button", name="Trace")).to_be_disabled()
    labels, maps = bare_session(CHURN).run(None, {"age": rows[:, :1], "debt": rows[:, 1:]})
    scored = list(csv.DictReader(io.StringIO(console.saved_by("Download as CSV").read_text())))
    assert [np.float32(row["probability.1"]) for row in scored] == [each[1] for each in maps]
    answers = answers_of_the_snippets(console, tmp_path, ORTSERVE_PREDICT_KEY=PREDICT)
    assert [answer["label"] for answer in answers] == [labels.tolist()] * 2

    kind(console, "NumPy").check()
    np.savez(arrays := tmp_path / "row.npz", age=[[0.0]], debt=[[1.0]])
    choose(console, arrays)
    console.press("Predict")
    assert ranked(console) == (["1", "0"], pytest.approx(softmax([1, 0])))
    page.reload()
    expect(console.side).to_contain_text("Choose row.npz again")

    expect(kind(console.open("models/colours/1/try"), "Image")).to_be_checked()
    (image := tmp_path / "lime.png").write_bytes(saved(Image.new("RGB", (5, 4), "lime")))
    choose(console, image)
    pixel = "(canvas) => [...canvas.getContext('2d').getImageData(2, 2, 1, 1).data]"
    assert page.get_by_role("img", name="Preview of lime.png").evaluate(pixel) == [0, 255, 0, 255]
    console.press("Predict")
    assert ranked(console) == (["lime", "red", "blue"], pytest.approx(softmax([1, -1, -1]), abs=1e-5))
    console.expect_refusals(401)


def test_a_download_holds_the_answer_on_show(console, server, tmp_path):
    model = """g (string[N] name, float[N] cost) => (string[N] label, float[N] score) {
        label = Identity (name) score = Neg (cost) }"""
    server.publish("prices", onnx_text(model))
    names, costs = ["=1+1", AWKWARD, "-5", ""], np.float32([123456.5, 0.123456, 1e-9, -2])
    pq.write_table(pa.table({"cost": costs, "name": names}), table := tmp_path / "rows.parquet")
    kind(console.open("models/prices/1/try"), "Table").check()
    choose(console, table)
    console.press("Predict")
    result = console.region("Result")
    expect(result.get_by_role("row").nth(1).get_by_role("cell")).to_have_text(["1", "=1+1", "-123456.5"])
    with console.cut_off():
        heads, *rows = csv.reader(io.StringIO(console.saved_by("Download as CSV").read_text()))
    assert heads == ["label", "score"]
    assert [(label, np.float32(score)) for label, score in rows] == list(
        zip(["'=1+1", *names[1:]], -costs, strict=True)
    )

    kind(console, "JSON").check()
    console.page.get_by_label("Inputs").fill('{"name": ["low", "high"], "cost": [-0.25, -0.75]}')
    console.press("Predict")
    expect(result.get_by_role("listitem")).to_have_text(["Row 1lowscore 0.25", "Row 2highscore 0.75"])


def test_nothing_that_was_said_of_other_inputs_stays(console, server, tmp_path):
    page, result = console.page, console.region("Result")
    server.publish("root", onnx_text("g (float[N] x) => (float[N] y) { [root] y = Sqrt (x) }"))
    server.publish("root", adding(1).replace(" x", " z").replace("(x", "(z"), activate=False)
    np.save(array := tmp_path / "x.npy", [4.0, -1.0])
    kind(console.open("models/root/1/try"), "NumPy").check()
    choose(console, array)
    console.press("Trace")
    expect(console.box("root")).to_have_class(re.compile("culprit"))
    kind(console, "JSON").check()
    expect(console.box("root")).not_to_have_class(re.compile("culprit"))
    expect(result).to_be_empty()

    held = []
    page.route("**/predict", lambda route: held.append(route), times=1)
    with page.expect_request("**/predict"):
        console.press("Predict")
    with page.expect_event("requestfailed"):
        page.get_by_label("Inputs").fill(typed := '{"x": [9]}')
    expect(result).to_be_empty()
    page.unroute("**/predict")
    console.press("Predict")
    assert json.loads(page.get_by_label("Outputs").text_content()) == {"y": [3]}

    page.get_by_label("Version", exact=True).select_option("2")
    expect(console.side).to_contain_text("typed for version 1, and may no longer fit. These inputs have changed: x, z")
    expect(result).to_be_empty()
    page.reload()
    expect(page.get_by_label("Inputs")).to_have_value(typed)
    assert console.context.storage_state()["origins"] == []
    console.press("Start from an example")
    console.press("Predict")
    assert json.loads(page.get_by_label("Outputs").text_content()) == {"y": [1.5]}
