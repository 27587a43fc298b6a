import pytest

from tests.cli.mock_segmenter import MockSegmenter


@pytest.fixture
def segmenter(monkeypatch):
    """Makes `predict` use a fresh subclass of `MockSegmenter`, whose class attributes a test may change."""

    class Segmenter(MockSegmenter):
        call_count = 0

    monkeypatch.setattr("edgeseg.inference.segmenter.Segmenter", Segmenter)
    return Segmenter
