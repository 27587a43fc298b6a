"""The CT settings follow the weights through fine-tuning, and never reach other labels."""

import json

import pytest

from edgeseg import Segmenter

OPTIONS = ["--epochs", 1, "--batch-size", 32, "--set", "validate#handlers#0#batches=1"]


@pytest.fixture
def fine_tune(run_cli, ct_run, ct_dataset, tmp_path):
    def run(*options, weights=ct_run):
        command = [
            "train",
            "evitunet_synapse",
            "--weights",
            weights,
            "--data",
            ct_dataset,
            "--output",
            tmp_path / "run",
        ]
        run_cli(*command, *OPTIONS, *options)
        return Segmenter(tmp_path / "run").settings

    return run


def test_the_same_labels_keep_every_setting(fine_tune, ct_run):
    settings = fine_tune()
    assert settings == Segmenter(ct_run).settings
    assert (settings.field_of_view, settings.in_channels, len(settings.component_rules)) == (384, 5, 8)


def test_other_labels_get_no_component_rules(fine_tune):
    settings = fine_tune("--labels", "liver=5,spleen=7")
    assert (settings.out_channels, settings.in_channels, settings.component_rules) == (3, 5, {})


def test_other_labels_get_the_rules_that_the_user_gives(fine_tune):
    rules = {"liver": {"min_fraction": 1}}
    assert fine_tune("--labels", "liver=5", "--set", f"component_rules={json.dumps(rules)}").component_rules == rules


def test_other_slice_offsets_keep_the_rest_of_the_weights(fine_tune):
    assert fine_tune("--config", "paper", "--epochs", 1).in_channels == 1
