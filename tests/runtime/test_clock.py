from fedsim.clock import format_seconds


def test_a_time_that_rounds_to_a_second_is_shown_as_one():
    assert list(map(format_seconds, (0.9994, 0.9996))) == ["999 ms", "1 s"]
