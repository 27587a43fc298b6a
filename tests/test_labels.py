import pytest

from edgeseg.errors import InputError
from edgeseg.labels import parse_labels


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"2": "tumour", "0": "Background", " 1": " liver"}, {"liver": 1, "tumour": 2}),
        ({0: "air", 1.0: "liver"}, {"liver": 1}),
        ({"bg": 0, "b": "2.0", "a": 1.0}, {"b": 2, "a": 1}),
        ({"5": 2}, {"5": 2}),
        (["background", "a"], {"a": 1}),
    ],
)
def test_parse_labels_accepts_dataset_json_forms(value, expected):
    assert list(parse_labels(value).items()) == list(expected.items())


@pytest.mark.parametrize(
    "value",
    [{"0": "background"}, {"1": "a", "2": "a"}, {"background": 1}, {"a": [1, 2]}, {"a": 1.5}, {"a": True}, [{"a": 1}]],
)
def test_parse_labels_refuses_ambiguous_mappings(value):
    with pytest.raises(InputError, match="labels"):
        parse_labels(value)
