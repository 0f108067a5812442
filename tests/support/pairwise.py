"""Check that a table of test cases combines every value of one factor with those of every other."""

import itertools


def missing_pairs(factors, cases):
    """Return the pairs of values, of two different factors, that no case has together.

    Args:
        factors: The values that each factor can take, by the factor's name.
        cases: For each case, a dict with the value of each factor that applies to it.

    Returns:
        A list with a dict of two items for each missing pair.

    Example:
        >>> missing_pairs({"a": [0, 1], "b": [0]}, [{"a": 0, "b": 0}])
        [{'a': 1, 'b': 0}]
    """
    pairs = [
        {first: first_value, second: second_value}
        for first, second in itertools.combinations(factors, 2)
        for first_value, second_value in itertools.product(factors[first], factors[second])
    ]
    return [pair for pair in pairs if not any(pair.items() <= case.items() for case in cases)]
