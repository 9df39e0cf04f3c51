import numpy as np
import pytest

from casemate.errors import CasemateError, require_number


@pytest.mark.parametrize(
    "value", [10**400, np.float32("inf"), float("nan"), -1, "1", None], ids=type
)
def test_require_number_rejects_non_finite_negative_and_non_numeric_values(value):
    with pytest.raises(CasemateError, match=r"^rate must be a finite number >= 0, got .{1,60}\.$"):
        require_number("rate", value)
