"""The tests that every method must pass, for a user's own as for the built-in. They need pytest."""

import pytest

pytest.register_assert_rewrite("foreseg.testing.suite")

from foreseg.testing.suite import MethodSuite  # noqa: E402

__all__ = ["MethodSuite"]
