import os

import pytest

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session")
def download():
    from plaingrpo.models.hub import model_folder

    return lambda name: model_folder(f"HuggingFaceTB/{name}", weights=True)
