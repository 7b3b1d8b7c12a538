import warnings

import pytest


@pytest.fixture(autouse=True)
def quiet_pycocotools():
    warnings.filterwarnings("ignore", "__array__ implementation", DeprecationWarning)
