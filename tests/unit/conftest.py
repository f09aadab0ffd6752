import pytest

from autostrategy.launch.local import Job


@pytest.fixture(autouse=True)
def quick_tests_launch_nothing(request, monkeypatch):
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(Job, "__init__", lambda *_: pytest.fail("a unit test that launches must be marked slow"))
