"""Merging with scikit-learn's text operators, whose tokenizer pads each text to the longest of its batch."""

import numpy as np
import pytest
from skl2onnx import to_onnx
from skl2onnx.common.data_types import StringTensorType
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from tests.graph.analysis.validating import validate
from tests.scheduling.merged import Merged
from tests.support.models import bare_session, parse

pytestmark = pytest.mark.anyio

TRAINING = ["the cat sat", "a dog ran far away", "The dog sat", "cat and mouse"]
TEXTS = ["", "the", "?!", "The CAT sat", "dog ran far away and the cat and mouse sat", "# #", "unknown words", " "]
TOKENIZER = 'com.microsoft.Tokenizer <mark = {}, mincharnum = 1, pad_value = "#", tokenexp = "[a-z#]+">'


@pytest.fixture
def anyio_backend():
    return "asyncio"


def counting(pool, columns="", mark=0, gram=1, before="Identity", tokens=None):
    counts = [0] * gram
    return parse(f"""g (string[N{columns}] x) => (y) {{
        texts = {before} (x) {tokens or "tokens = " + TOKENIZER.format(mark)} (texts) flat = Flatten (tokens)
        y = TfIdfVectorizer <mode = "TF", min_gram_length = {gram}, max_gram_length = {gram}, max_skip_count = 0,
            ngram_counts = {counts}, ngram_indexes = {list(range(len(pool) // gram))},
            pool_strings = [{", ".join(f'"{word}"' for word in pool)}]> (flat) }}""")


@pytest.mark.parametrize(
    ("vectorizer", "shape"),
    [
        (TfidfVectorizer(), [None, 1]),
        (TfidfVectorizer(lowercase=False, ngram_range=(1, 2)), [None, 1]),
        # skl2onnx only leaves its stop words out of the vocabulary.
        (CountVectorizer(ngram_range=(1, 3), stop_words=["and"]), [None]),
    ],
)
async def test_a_text_classifier_merges_and_answers_as_scikit_learn_does(tmp_path, vectorizer, shape):
    pipeline = make_pipeline(vectorizer, LogisticRegression()).fit(TRAINING, [0, 1, 1, 0])
    options = {type(vectorizer): {"locale": "C"}, LogisticRegression: {"zipmap": False}}
    model = to_onnx(pipeline, initial_types=[("x", StringTensorType(shape))], options=options)
    merged = Merged(tmp_path, model)
    assert merged.analysis.mergeable, merged.analysis.reason

    def rows(texts):
        return {"x": np.array(texts, object).reshape(-1, *shape[1:])}

    for texts in (TEXTS, ["", "?", ""] * 2):
        assert await merged.runs_for([rows([text]) for text in texts]) < len(texts)
    known = ["", "the", "the cat sat", "dog ran far away"]
    np.testing.assert_allclose(bare_session(model).run(None, rows(known))[1], pipeline.predict_proba(known), atol=1e-5)


@pytest.mark.parametrize(
    ("model", "columns"),
    [
        (counting(["cat", "dog"], ",2"), 2),
        (counting(["cat", "dog"], mark=1), None),
        (counting(["cat", "sat"], gram=2, tokens="tokens, lengths = StringSplit"), None),
    ],
)
async def test_other_counts_that_ignore_the_padding_merge(tmp_path, model, columns):
    merged = Merged(tmp_path, model)
    texts = np.array([TEXTS, TEXTS[::-1]], object).T if columns else np.array(TEXTS, object)
    assert await merged.runs_for([{"x": texts[[row]]} for row in range(len(texts))]) < len(texts)


@pytest.mark.parametrize(
    ("model", "texts", "cause"),
    [
        (counting(["cat", "#"]), ["cat", "cat sat"], "pads texts with a token"),
        (counting(["cat", "\x02"], mark=1), ["", "cat"], "marks an empty text"),
        (counting(["cat", "sat"], ",2", gram=2), [["cat", "sat"], ["a b", "c"]], "along the rows"),
        (
            counting(["cat"], before='StringNormalizer <stopwords = ["the"], is_case_sensitive = 1, locale = "C">'),
            ["the", "cat"],
            "stop word",
        ),
    ],
)
def test_counts_that_depend_on_other_texts_are_refused(tmp_path, model, texts, cause):
    session, texts = bare_session(model), np.array(texts, object)
    alone, together = (session.run(None, {"x": rows})[0] for rows in (texts[:1], texts))
    assert not np.array_equal(alone[0], together[0])

    analysis, _ = validate(tmp_path, model)
    assert not analysis.mergeable
    assert cause in analysis.reason


def test_pairs_are_proven_only_for_one_text_in_a_row(tmp_path):
    analysis, _ = validate(tmp_path, counting(["cat", "sat"], ",C", gram=2), {"x": np.array([["cat"], ["sat"]])})
    assert analysis.mergeable
    assert analysis.equal_sizes is None


def test_tokens_that_are_not_only_counted_are_refused(tmp_path):
    model = parse(f"g (string[N] x) => (y) {{ y = {TOKENIZER.format(0)} (x) }}")
    assert not validate(tmp_path, model, {"x": np.array(["cat", "dog", "ant"])})[0].mergeable
