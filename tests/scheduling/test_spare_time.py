"""How much of a core background work gets."""

import pytest

from service.scheduling.spare_time import share_for


@pytest.mark.parametrize(
    ("spare_cores", "loop_busy", "share"),
    [(30, 0, 1), (1, 0.1, 0.5), (30, 0.9, 0.2), (30, 1, 0.1), (0, 0.1, 0.1), (-0.1, 1.1, 0.1)],
)
def test_it_gets_a_part_of_what_is_spare_and_never_nothing(spare_cores, loop_busy, share):
    assert share_for(spare_cores, loop_busy) == pytest.approx(share)
