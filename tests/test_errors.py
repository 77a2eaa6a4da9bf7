from tfh5rl.errors import format_names


def test_format_names_counts_the_omitted_names():
    assert format_names("abcd", max_count=2) == "'a', 'b' and 2 more"
    assert format_names([]) == "none"
