import pytest

pytest.register_assert_rewrite("tests.adapters.deepspeed.runs")
