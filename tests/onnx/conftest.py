import pytest
from oracles import reseed


@pytest.fixture(autouse=True)
def same_numbers_in_any_order():
    reseed()
