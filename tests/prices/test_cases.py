"""Prices every case."""

import pytest

from tests.prices import CASES
from tests.prices.case import LIBRARIES


def parameter(case):
    needs_library = case.kernel.name.partition("::")[0] in LIBRARIES
    return pytest.param(case, id=f"{case.kernel.name}-", marks=[pytest.mark.peers] if needs_library else [])


@pytest.mark.parametrize("case", [parameter(case) for case in CASES])
def test_price(case):
    assert case.kernel.price(list(case.expected)) == case.expected
