"""Formatting numbers."""

from trainvet.core.text import percent, rounded


def test_numbers_keep_their_digits():
    values = (1e-7, 0.00012345, 0.0123456, 999.9, 123456.7, 1.2345e12, -0.0)
    assert [rounded(v) for v in values] == [
        "1e-7",
        "1.23e-4",
        "0.0123",
        "1000",
        "123457",
        "1.23e12",
        "0",
    ]
    assert (percent(99_999, 100_000), percent(1, 10**9)) == ("99.999%", "1e-7%")
    assert percent(6, 10**6) == "0.0006%"
