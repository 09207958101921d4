"""Against Paddle itself.

CORTEN_PADDLE2_PYTHON and CORTEN_PADDLE3_PYTHON name interpreters that have it. Each writes its own format.
"""

import os

import numpy as np
import pytest
from paddle_cases import CASES

import corten
from builders import ROOT, execute


@pytest.fixture(scope="module", params=[("CORTEN_PADDLE2_PYTHON", "pdmodel"), ("CORTEN_PADDLE3_PYTHON", "json")])
def cases(request, tmp_path_factory):
    variable, suffix = request.param
    if variable not in os.environ:
        pytest.skip(f"{variable} is not set")
    folder = tmp_path_factory.mktemp(suffix)
    execute(os.environ[variable], ROOT / "tests/paddle/paddle_cases.py", folder)
    return lambda name: folder / name / f"model.{suffix}"


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", CASES)
def test_operators(cases, name, backend):
    path = cases(name)
    results = corten.load(path, backend).run(dict(np.load(path.with_name("inputs.npz"))))
    answers = np.load(path.with_name("answers.npz"))
    for got, (number, want) in zip(results.values(), answers.items(), strict=True):
        np.testing.assert_allclose(got, want, 1e-4, 1e-5, err_msg=number, strict=True)
