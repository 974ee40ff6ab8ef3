import pytest

from service.scheduling.cost import CostFit, Returns, ShortRuns


def test_a_slow_run_sends_its_size_back_to_the_threads():
    short = ShortRuns(is_steady=True)
    short.observe(size=100, cpu_seconds=0.0001, answered=True)
    assert short.most_size == 200
    short.observe(size=200, cpu_seconds=0.01, answered=True)
    assert short.most_size == 100


def test_a_quick_failure_says_nothing_of_a_whole_run():
    short = ShortRuns(is_steady=True)
    short.observe(size=100, cpu_seconds=0.0001, answered=False)
    assert short.most_size == 0


def test_one_slightly_long_run_is_forgiven_and_a_second_is_not():
    short, found = ShortRuns(is_steady=True), []
    for seconds in (0.0001, 0.001, 0.001):
        short.observe(size=100, cpu_seconds=seconds, answered=True)
        found.append(short.most_size >= 100)
    assert found == [True, True, False]


def fitted(*runs):
    fit = CostFit()
    for run in runs:
        fit.observe(*run)
    return fit.cost


def test_the_line_through_the_runs_is_found():
    assert fitted((1, 5.5), (8, 9), (32, 21)) == pytest.approx((5, 0.5, 0))


@pytest.mark.parametrize("outlier", [(1, 500), (32, 500), (64, 500)])
def test_one_slow_run_does_not_bend_the_line(outlier):
    assert fitted((1, 5.5), (32, 21), outlier) == pytest.approx((5, 0.5, 0))


def test_runs_of_about_one_size_ask_for_a_larger_one():
    assert [fitted(*[(size, 1) for size in sizes]).untried for sizes in ([2], [2, 5], [2, 8])] == [8, 8, 0]


@pytest.mark.parametrize("runs", [[(1, 1), (8, 100)], [(1, 100), (8, 1)]], ids=["merging loses", "noise"])
def test_no_part_of_the_line_is_negative_and_rows_are_never_free(runs):
    fixed, per_position, _ = fitted(*runs)
    assert fixed >= 0
    assert per_position > 0


def test_callers_that_wait_for_their_answers_are_expected_back_until_they_have_left():
    returns = Returns()
    for start in range(1, 10):
        returns.answered(8, start)
        for caller in range(8):
            assert returns.expected(start + caller / 1000) == 8 - caller
            returns.arrived(start + (caller + 1) / 1000)
    assert (returns.gap, returns.come_in_bursts) == (pytest.approx(0.001), True)
    returns.answered(8, 10)
    assert (returns.expected(10.01), returns.expected(10.03)) == (8, 0)


def test_requests_on_a_schedule_are_no_burst():
    returns = Returns()
    for tick in range(1000):
        if not tick % 8:
            returns.answered(8, 1 + (tick - 0.5) / 1000)
        returns.arrived(1 + tick / 1000)
    assert not returns.come_in_bursts
