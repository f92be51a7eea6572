import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobctl.core import units


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("30", 1800),
        ("30:15", 1815),
        ("12:00:00", 43200),
        ("2-3", 183600),
        ("1-0:30", 88200),
        ("1h30m", 5400),
        ("1.5 hours", 5400),
    ],
)
def test_durations_are_read_as_slurm_and_people_write_them(text, seconds):
    assert units.parse_duration_s(text) == seconds


@given(st.integers(0, 10**7))
def test_a_slurm_time_reads_back_the_same(seconds):
    assert units.parse_duration_s(units.slurm_time(seconds)) == seconds
