"""Buckets and reused buffers, through IOBinding on the CPU provider. The `gpu` cases need a card."""

import ctypes
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx.parser
import pytest

from service.runtime import cuda
from service.runtime.agreement import agree
from service.runtime.bound import BoundSession
from service.runtime.bound_proof import prove
from service.runtime.buckets import IndependentRows
from service.runtime.capture_gate import GATE, CaptureGate, GpuBusy
from service.runtime.launchers import GraphLauncher, NodeLauncher
from service.runtime.onnxruntime_sessions import OrtRuntime
from service.runtime.session import Cancellation, Fault, SessionError, Tuning
from service.runtime.staging import CpuStaging, CudaStaging
from tests.support import faulty, minilm
from tests.support.models import bare_session, onnx_text

DENSE = onnx_text("""g (float[N,L] x, float k) => (float[N,L] y, float[N] top) <int64[1] axes = {1}> {
    m = Mul (x, k) y = Tanh (m) top = ReduceMax <keepdims = 0> (m, axes) }""")
OUTPUTS = ["y", "top"]
ROWS = IndependentRows({"x": 0}, {}, frozenset({"x", "k"}))
LAUNCHERS = pytest.mark.parametrize("launcher", [NodeLauncher, GraphLauncher])


def request(rows, seed=0, length=3):
    random = np.random.default_rng([rows, seed])
    return {"x": random.normal(size=(rows, length)).astype(np.float32), "k": np.array(random.random() + 1, np.float32)}


def tuning(example=None, outputs=OUTPUTS, rows=ROWS, with_graphs=False):
    return Tuning(with_graphs, example or request(2), outputs, 1e-3, rows, 16)


def assert_right(session, feeds, model=DENSE, outputs=OUTPUTS):
    found = session.run(outputs, feeds)
    assert agree(bare_session(model).run(outputs, feeds), found, 1e-4), found


class Spy:
    """A real onnxruntime session that notes its bound runs."""

    def __init__(self, native):
        self._native = native
        self.io_binding = native.io_binding
        self.runs = []
        self.before_run = lambda: None

    def run_with_iobinding(self, binding, options):
        self.runs.append((binding, options, threading.get_ident()))
        self.before_run()
        self._native.run_with_iobinding(binding, options)


def failing(text):
    def fail():
        raise RuntimeError(text)

    return fail


@pytest.fixture
def saved(tmp_path):
    def save(model):
        onnx.save(onnx.parser.parse_model(model), tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return save


@pytest.fixture
def opened(saved):
    def open_bound(model=DENSE, rows=ROWS, launcher=NodeLauncher, staging=None, device="cpu", **limits):
        plain = OrtRuntime().open_cpu(saved(model), 1)
        spy, plain.device = Spy(plain.native), device
        return BoundSession(plain, launcher(spy, staging or CpuStaging()), rows, 1e-3, **limits), spy

    return open_bound


@LAUNCHERS
def test_every_size_up_to_the_warmed_buckets_is_bound_and_right(opened, launcher):
    session, spy = opened(launcher=launcher)
    prove(session, tuning())
    proven = session.bound_runs
    for rows in (*range(16, 0, -1), *range(1, 17)):
        assert_right(session, request(rows, session.bound_runs))
    assert session.bound_runs == proven + 32
    assert len({binding for binding, _, _ in spy.runs}) == len((1, 2, 4, 6, 8, 12, 16))


def test_a_later_run_does_not_change_an_earlier_answer(opened):
    session, _ = opened()
    session.warm(OUTPUTS, request(4))
    answers = [session.run(OUTPUTS, request(4, seed)) for seed in range(4)]
    assert session.bound_runs == 4
    assert agree([bare_session(DENSE).run(None, request(4, seed)) for seed in range(4)], answers, 1e-6)


def test_a_bucket_is_filled_with_the_requests_own_rows(opened):
    # Each row's answer shows the largest value in the buffer, and zeros would be larger than these.
    model = onnx_text("g (float[N] x) => (float[N] y) { top = ReduceMax (x) y = Sub (top, x) }")
    session, _ = opened(model, IndependentRows({"x": 0}, {}, frozenset("x")))
    for values in ([9, 9, 9, 9], [9, 9, 9, 9], [9, 9, 9, 9], [-1, -2, -3]):
        assert_right(session, {"x": np.array(values, np.float32)}, model, ["y"])
    assert session.bound_runs == 2


def test_rows_on_other_axes_are_filled_and_trimmed_there(opened):
    model = onnx_text("g (int64[2,N,3] x) => (int64[3,2,N] y) { y = Transpose <perm = [2, 0, 1]> (x) }")
    rows = IndependentRows({"x": 1}, {"y": 2}, frozenset("x"))
    session, _ = opened(model, rows)
    prove(session, tuning({"x": np.arange(6).reshape(2, 1, 3)}, ["y"], rows))
    proven = session.bound_runs
    assert_right(session, {"x": np.arange(42).reshape(3, 7, 2).T}, model, ["y"])
    assert session.bound_runs == proven + 1


@pytest.mark.parametrize("rows", [None, IndependentRows({"x": 0}, {}, frozenset("x"))], ids=["unmergeable", "optional"])
def test_rows_that_may_affect_each_other_are_bound_as_they_come(opened, rows):
    model = onnx_text("g (float[N,3] x, float k = {1}) => (float[N,3] y) { m = Mul (x, k) y = Softmax <axis = 0> (m) }")
    session, _ = opened(model, rows)
    for seed in range(4):
        assert_right(session, request(3, seed), model, ["y"])
    assert session.bound_runs == 2


@pytest.mark.parametrize(
    ("graph", "value"),
    [
        ("(string[N] x) => (string[N] y) { y = Identity (x) }", np.array(["a"], object)),
        ("(float[N] x) => (string[N] y) { y = Cast <to = 8> (x) }", np.ones(1, np.float32)),
        ("(float[N] x) => (seq(float[N]) y) { y = SequenceConstruct (x, x) }", np.ones(1, np.float32)),
        ("(seq(float[N]) x) => (int64 y) { y = SequenceLength (x) }", [np.ones(1, np.float32)]),
        ("(float[N] x) => (float[N] y) { y = Neg (x) }", np.ones(0, np.float32)),
    ],
)
def test_what_cannot_be_bound_runs_plainly_and_fails_the_proof(opened, graph, value):
    model = onnx_text(f"g {graph}")
    session, spy = opened(model, None)
    for _ in range(3):
        assert_right(session, {"x": value}, model, ["y"])
    with pytest.raises(SessionError, match="cannot be bound"):
        prove(session, tuning({"x": value}, ["y"], None))
    assert not spy.runs


def test_a_narrow_type_runs_plainly(opened):
    session, spy = opened(onnx_text("g (float8e5m2[N] x) => (float[N] y) { y = Cast <to = 1> (x) }"), None)
    for _ in range(3):
        assert session.run(["y"], {"x": np.array([1, -2], ml_dtypes.float8_e5m2)})[0].tolist() == [1, -2]
    assert (spy.runs, session.failure) == ([], None)


def test_an_output_that_changes_its_shape_comes_from_a_plain_run(opened):
    model = onnx_text("g (float[2,3] x, int64[2] s) => (float[A,B] y) { n = Neg (x) y = Reshape (n, s) }")
    session, spy = opened(model, None)
    for shape in ([3, 2], [3, 2], [3, 2], [1, 6], [3, 2]):
        assert_right(session, {"x": request(2)["x"], "s": np.array(shape)}, model, ["y"])
    assert (len(spy.runs), session.bound_runs) == (3, 2)


@pytest.mark.parametrize("limits", [{"most_sets": 2}, {"most_bytes": 2 * 4 * 256}])
def test_shapes_past_the_limits_run_plainly(opened, limits):
    session, spy = opened(**limits)
    for seed in range(3):
        for length in range(1, 6):
            assert_right(session, request(1, seed, length))
    assert len(spy.runs) == 2


def test_each_choice_of_outputs_has_its_own_buffers(opened):
    session, _ = opened()
    for seed in range(3):
        for outputs in (["top"], ["top", "y"], OUTPUTS):
            assert_right(session, request(3, seed), outputs=outputs)
    assert session.bound_runs == 3


@LAUNCHERS
def test_threads_each_get_their_own_answers(opened, launcher):
    session, _ = opened(launcher=launcher)
    requests = [request(3 + seed % 2, seed, 500) for seed in range(400)]
    session.warm(OUTPUTS, requests[0])
    with ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(lambda feeds: session.run(OUTPUTS, feeds), requests))
    bare = bare_session(DENSE)
    assert agree([bare.run(None, feeds) for feeds in requests], answers, 1e-5)
    assert session.bound_runs
    assert session.failure is None


def test_a_cancelled_run_leaves_the_buffers_fit_for_the_next(opened):
    session, spy = opened()
    prove(session, tuning())
    cancellation, proven = Cancellation(), session.bound_runs
    spy.before_run = cancellation.request
    with pytest.raises(SessionError, match="terminate"):
        session.run(OUTPUTS, request(4), cancellation)
    assert_right(session, request(3))
    assert session.bound_runs == proven + 1


def test_each_graph_has_its_own_id_and_all_have_one_thread(opened):
    session, spy = opened(launcher=GraphLauncher)
    prove(session, tuning())
    session.run(OUTPUTS, request(1))
    with ThreadPoolExecutor(1) as other:
        other.submit(session.run, OUTPUTS, request(1)).result()
    graphs = {(binding, options.get_run_config_entry("gpu_graph_id")) for binding, options, _ in spy.runs}
    assert sorted(graph_id for _, graph_id in graphs) == list("1234567")
    assert len({thread for _, _, thread in spy.runs}) == 1


def test_the_thread_of_the_graphs_ends_with_their_session(opened):
    session, spy = opened(launcher=GraphLauncher)
    session.warm(OUTPUTS, request(1))
    thread = next(each for each in threading.enumerate() if each.ident == spy.runs[0][2])
    del session
    thread.join(30)
    assert not thread.is_alive()


def test_a_capture_is_put_off_while_the_card_is_busy(opened):
    session, spy = opened(launcher=GraphLauncher)
    with GATE.working():
        for seed in range(2):
            assert_right(session, request(1, seed))
    assert not spy.runs
    for seed in range(3):
        assert_right(session, request(1, seed))
    assert session.bound_runs == 1


def test_other_work_waits_for_a_capture():
    gate, worked = CaptureGate(), threading.Event()

    def work():
        with gate.working():
            worked.set()

    with ThreadPoolExecutor(1) as other:
        with gate.alone(1):
            other.submit(work)
            assert not worked.wait(0.1)
            with pytest.raises(GpuBusy), gate.alone(0):
                pass
        assert worked.wait(30)


def test_a_failed_capture_ends_all_graphs_but_no_request(opened):
    session, spy = opened(launcher=GraphLauncher, device="cuda:0")
    session.warm(OUTPUTS, request(1))
    spy.before_run = failing(faulty.cuda_failure(901, "operation failed due to a previous error during capture"))
    for rows in (2, 2, 1):
        assert_right(session, request(rows))
    assert ("901" in session.failure, len(spy.runs)) == (True, 2)


def test_a_lack_of_memory_in_a_bucket_is_left_to_a_plain_run_but_a_sticky_error_is_raised(opened):
    session, spy = opened(device="cuda:0")
    session.warm(OUTPUTS, request(3))
    spy.before_run = failing(faulty.TRIGGERS[faulty.OUT_OF_MEMORY])
    assert_right(session, request(3))
    spy.before_run = failing(faulty.TRIGGERS[faulty.STICKY])
    with pytest.raises(SessionError) as raised:
        session.run(OUTPUTS, request(3))
    assert raised.value.fault is Fault.STICKY_ERROR


@LAUNCHERS
@pytest.mark.parametrize("copies", [1, 2, 3])
def test_the_proof_finds_inputs_that_stop_arriving(opened, launcher, copies):
    session, _ = opened(launcher=launcher, staging=faulty.StaleStaging(copies))
    with pytest.raises(SessionError, match="differs from a plain run"):
        prove(session, tuning())


def test_the_proof_needs_an_answer_that_changes(opened):
    session, _ = opened(onnx_text("g (int64[N] x) => (int64[N] y) { y = Neg (x) }"), None)
    with pytest.raises(SessionError, match="samples"):
        prove(session, tuning({"x": np.zeros(2, np.int64)}, ["y"], None))


def test_buffers_made_after_the_proof_are_checked_before_they_answer(opened):
    session, spy = opened(launcher=GraphLauncher, staging=faulty.StaleStaging(copies=2))
    for seed in range(5):
        assert_right(session, request(1, seed))
    assert ("differs" in session.failure, len(spy.runs)) == (True, 2)


class Cudart:
    """CUDA's runtime library with room for one block."""

    def __init__(self):
        self.freed = []
        self.cudaSetDevice = lambda index: 0
        self.cudaGetLastError = lambda: 0
        self.cudaGetErrorString = lambda status: b"out of memory"
        self.cudaFree = lambda address: self.freed.append(address.value)

    def cudaMalloc(self, address, size):
        address.contents.value, self.cudaMalloc = 2**40, lambda address, size: 2
        return 0


def test_device_memory_is_freed_with_its_block_and_a_lack_of_it_is_named():
    staging = CudaStaging(library := Cudart(), 0)
    block = staging.on_device(8)
    with pytest.raises(SessionError) as raised:
        staging.on_device(8)
    assert (raised.value.fault, block.address, library.freed) == (Fault.OUT_OF_MEMORY, 2**40, [])
    del block
    gc.collect()
    assert library.freed == [2**40]


@pytest.mark.gpu
def test_bytes_go_through_a_card_and_back():
    staging = CudaStaging(cuda.runtime_library(), cuda.discover().gpus[-1].id)
    sent, on_card, received = staging.on_host(256), staging.on_device(256), staging.on_host(256)
    sent.as_bytes()[:] = range(256)
    staging.copy(on_card, sent)
    staging.copy(received, on_card)
    assert ctypes.string_at(received.address, 256) == bytes(range(256))


@pytest.mark.gpu
@pytest.mark.parametrize("with_graphs", [False, True])
def test_two_sessions_on_a_card_bind_new_shapes_while_the_other_runs(saved, with_graphs):
    model, bare = saved(DENSE), bare_session(DENSE)
    sessions = [OrtRuntime().open_tuned(model, 0, None, False, tuning(with_graphs=with_graphs)) for _ in range(2)]
    requests = [request(1 + seed % 16, seed, 3 + seed % 3) for seed in range(1000)]
    with ThreadPoolExecutor(2) as threads:
        answers = list(threads.map(lambda session: [session.run(OUTPUTS, feeds) for feeds in requests], sessions))
    assert agree([[bare.run(None, feeds) for feeds in requests]] * 2, answers, 1e-3)
    assert [(session.failure, session.bound_runs > 800) for session in sessions] == [(None, True)] * 2


@pytest.mark.gpu
def test_a_graph_is_refused_for_an_input_that_the_cpu_reads(saved):
    model = saved(onnx_text("g (float[3,3] x, int64 axis) => (float[3,3] y) { y = CumSum (x, axis) }"))
    example = {"x": request(3)["x"], "axis": np.array(1)}
    with pytest.raises(SessionError, match="read on the CPU"):
        OrtRuntime().open_tuned(model, 0, None, False, tuning(example, ["y"], None, with_graphs=True))


@pytest.mark.parametrize("path", ["cpu", *(pytest.param(each, marks=pytest.mark.gpu) for each in ("bound", "graphs"))])
def test_minilm_gives_each_sentence_its_own_answer(path, tmp_path):
    model = tmp_path / "model.onnx"
    model.symlink_to(minilm.download("onnx/model.onnx"))
    sentences, outputs = minilm.encoded_sentences()[:8], ["last_hidden_state"]
    rows = IndependentRows(dict.fromkeys(sentences[0], 0), {}, frozenset(sentences[0]))
    wanted = Tuning(path == "graphs", sentences[0], outputs, 1e-3, rows, 4)
    if path == "cpu":
        plain = OrtRuntime().open_cpu(model, 1)
        prove(session := BoundSession(plain, NodeLauncher(plain.native, CpuStaging()), rows, 1e-3), wanted)
    else:
        session = OrtRuntime().open_tuned(model, 0, None, False, wanted)
    bare, proven = bare_session(model), session.bound_runs
    for feeds in sentences * 4:
        assert agree(bare.run(outputs, feeds), session.run(outputs, feeds), 1e-3)
    assert session.bound_runs >= proven + 2 * len(sentences)
