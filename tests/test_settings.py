import pytest

from edgeseg.errors import InputError
from edgeseg.labels import parse_labels
from edgeseg.settings import Settings, parse_window


@pytest.mark.parametrize(
    ("typed", "labels"),
    [
        ("a,b", {"a": 1, "b": 2}),
        (("a", 5), {"a": 1, "5": 2}),
        ("b=7, left a=3", {"b": 7, "left a": 3}),
        ("background,a", {"a": 1}),
        ({"background": 0, "a": "4"}, {"a": 4}),
    ],
)
def test_labels(typed, labels):
    assert list(parse_labels(typed).items()) == list(labels.items())


@pytest.mark.parametrize("typed", ["", "a,a", "a,,b", "a=1,b=1", "a=1,b", "a=0", "a=256", "a=x", "a=-1", {}, []])
def test_ambiguous_labels_are_refused(typed):
    with pytest.raises(InputError, match="labels"):
        parse_labels(typed)


@pytest.mark.parametrize("typed", ["275,-125", "1", "a,b", "0,inf", "nan,1", 5, None])
def test_impossible_windows_are_refused(typed):
    with pytest.raises(InputError, match="window"):
        parse_window(typed)


def test_object_settings_follow_scale_and_labels():
    options = {"pixel_size": 0.25, "instance_radius": 8}
    assert Settings("picture", "Net", "a", 64, **options).pixel_size is None
    assert Settings("picture", "Net", "a", 64, scale=1, **options).out_channels == 2
    assert Settings("picture", "Net", "a,b", 64, scale=1, **options).out_channels == 3
