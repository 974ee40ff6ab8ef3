"""docs/examples/sentiment: a tokenizer step, an ONNX classifier and a label step, under concurrent callers."""

from concurrent.futures import ThreadPoolExecutor

from docs.examples.sentiment.build import build
from tests.support import sentiment
from tests.support.server import wait_until

CALLERS = 32


def test_concurrent_callers_get_their_own_answers_from_merged_runs(start_server, tmp_path):
    repository, texts = build(tmp_path / "repository"), sentiment.texts(CALLERS)
    expected = sentiment.expected_answers(repository, texts)
    assert {answer["label"][1][0] for answer in expected} == {"negative", "neutral", "positive"}
    # The tokenizer waits for all the callers, so that they reach the classifier together however they are timed.
    config = repository / "tokenizer/config.pbtxt"
    waiting = "dynamic_batching { max_queue_delay_microseconds: 20000000 }"
    config.write_text(config.read_text().replace("dynamic_batching {}", waiting))
    server = start_server("--triton-repository", repository)

    def answer(text):
        reply = server.http.post(sentiment.PATH, content=sentiment.request_body(text))
        assert reply.status_code == 200, reply.text
        return sentiment.answer_in(reply.content)

    with ThreadPoolExecutor(CALLERS) as callers:
        assert list(callers.map(answer, texts)) == expected

    def classifier(metric):
        return server.metric(metric, model="classifier")

    wait_until(lambda: classifier("ortserve_batch_rows_sum") == CALLERS, "the classifier's runs to be counted")
    assert classifier("ortserve_batch_rows_count") <= CALLERS / 4
