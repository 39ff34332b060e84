import importlib

import pytest

from tests.helpers.needs import need_package


@pytest.fixture(scope="session")
def keras(tmp_path_factory):
    need_package("keras")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERAS_BACKEND", "numpy")
        patch.setenv("KERAS_HOME", str(tmp_path_factory.mktemp("keras")))
        return importlib.import_module("keras")
