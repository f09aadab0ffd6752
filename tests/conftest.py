import gc
import warnings

import pytest
from paths import ROOT

warnings.filterwarnings("ignore", message="No ccache found")


# The slowest folders go first, so that no worker is left alone with a long file at the end.
_FOLDERS = ("distributed", "libraries", "parity", "cli", "docs", "unit")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: _FOLDERS.index(item.path.relative_to(ROOT / "tests").parts[0]))
    gc.freeze()  # or every collection would scan all of Paddle's modules


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import paddle

        if not paddle.device.cuda.device_count():
            pytest.skip("needs a GPU")


@pytest.fixture
def command(capsys):
    from autostrategy.cli import main

    def run(*args, status=0):
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, args)))
        printed = capsys.readouterr()
        assert stop.value.code == status, printed.err
        return printed.err if status else printed.out

    return run
