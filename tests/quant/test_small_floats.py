import ml_dtypes
import numpy as np
import pytest

from finback.quant.small_floats import E2M1, E4M3, E8M0


@pytest.mark.parametrize(
    ("table", "kind", "codes"),
    [(E2M1, "float4_e2m1fn", 16), (E4M3, "float8_e4m3fn", 256), (E8M0, "float8_e8m0fnu", 256)],
)
def test_every_code_has_the_value_that_ml_dtypes_gives_it(table, kind, codes):
    theirs = np.arange(codes, dtype=np.uint8).view(getattr(ml_dtypes, kind)).astype(np.float32)
    np.testing.assert_array_equal(table, theirs, strict=True)
