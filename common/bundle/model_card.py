"""Generates the model card of trained weights: docs/README.md, docs/data_license.txt and metadata.json's fields."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..settings import Settings
from .card_checksums import Card
from .config import resolve_static_value
from .input_description import describe_input_steps, describe_output_steps
from .weights_terms import UNSTATED_LICENSE, find_inherited_terms, format_inherited_terms

RECIPE_IDS = ("epochs", "batch_size", "learning_rate", "weight_decay", "seed", "fold")
UNSTATED_DATA = "The trainer of these weights has not named the training data, its authors or its licence."


@dataclass
class TrainingSummary:
    """What is known about the training of a weights file."""

    config: dict[str, Any] | None = None  # train.json as it was executed
    inherited_terms: str | None = None  # None looks them up from the initial weights in `config`
    case_counts: dict[str, int] = field(default_factory=dict)
    validation_dice: float | None = None

    def get_value(self, id: str) -> Any:
        """Return a value of `config`, or None if it is absent or an expression."""
        with suppress(InputError):
            return self.config and resolve_static_value(self.config.get(id), self.config)
        return None

    def is_fine_tuned(self) -> bool:
        return self.config is not None and self.config.get("weights") is not None

    def is_pretrained(self) -> bool:
        return str(self.get_value("pretrained")).lower() not in ("none", "false")


def escape_markdown(text: str) -> str:
    """Return one line in which no character is markup. Character references work in every Markdown dialect."""
    markup = r"[\\`*\[\]<>&|~#$@{}]|:(?=\S)|(?<![^\W_])_|_(?![^\W_])|(?<=www)\."
    return re.sub(markup, lambda match: f"&#{ord(match[0])};", " ".join(text.split()))


def describe_license(training: TrainingSummary) -> str:
    if training.is_fine_tuned():
        terms = training.inherited_terms or find_inherited_terms(Path(str(training.get_value("weights"))))
        return terms or format_inherited_terms("earlier weights")
    return format_inherited_terms("a pretrained encoder") if training.is_pretrained() else UNSTATED_LICENSE


def describe_training(training: TrainingSummary) -> str:
    if training.config is None:
        return "The configuration that trained these weights is not known. `configs/train.json` trains new ones."
    rows: dict[str, Any] = {id: value for id in RECIPE_IDS if isinstance(value := training.get_value(id), int | float)}
    if isinstance(optimizer := training.config.get("optimizer"), dict):
        rows["optimizer"] = str(optimizer.get("_target_")).rpartition(".")[2]
    start = "pretrained encoder" if training.is_pretrained() else "random"
    rows["initial weights"] = "earlier weights" if training.is_fine_tuned() else start
    if training.config.get("teacher"):
        rows["teacher"] = "yes"
    lines = [f"| {name} | {escape_markdown(str(value))} |" for name, value in rows.items()]
    return "\n".join(["| Setting | Value |", "|---|---|", *lines])


def describe_performance(training: TrainingSummary) -> str:
    text = "No test score is stated. `edgeseg evaluate BUNDLE --data DATA --output scores` measures one."
    if training.validation_dice is None:
        return text
    return f"Mean Dice {training.validation_dice:.3f} on the validation cases, which selected these weights.\n{text}"


def select_network_references(references: list[str], network: str) -> list[str]:
    """Keep the papers whose title starts with the network's name. The others cite another model's data."""
    return [text for text in references if re.sub(r"\W", "", text).lower().startswith(network.lower())]


def build_card(name: str, metadata: dict[str, Any], settings: Settings, training: TrainingSummary) -> Card:
    """Return the card of weights with `settings`. `metadata` gives only the version and the network's references."""
    task = f"Segments {', '.join(settings.labels)} in {'CT volumes' if settings.kind == 'ct' else 'RGB images'}"
    network = " ".join(filter(None, (settings.network, settings.variant)))
    references = select_network_references(metadata.get("references", []), settings.network)
    weights_license = describe_license(training)
    counts = ", ".join(f"{count} {split}" for split, count in training.case_counts.items() if count)
    input_steps = [f"{index}. {step}" for index, step in enumerate(describe_input_steps(settings), 1)]
    labels = [
        f"| {index} | {id} | {escape_markdown(label)} |"
        for index, (label, id) in enumerate([("background", 0), *settings.labels.items()])
    ]
    sections = {
        "Data": f"{UNSTATED_DATA}\nCases by split: {escape_markdown(counts)}." if counts else UNSTATED_DATA,
        "Training configuration": describe_training(training),
        "Input": "\n".join(
            ["The commands below read image files. To call the network of `monai.bundle.load`:", "", *input_steps]
        ),
        "Output": "\n".join(
            [" ".join(describe_output_steps(settings)), "", "| Class | Id in masks | Label |", "|---|---|---|", *labels]
        ),
        "Performance": describe_performance(training),
        "Commands": "```sh\n"
        "python -m monai.bundle run --config_file BUNDLE/configs/inference.json --dataset_dir IMAGES --output_dir out\n"
        "python -m monai.bundle run --config_file BUNDLE/configs/train.json --dataset_dir DATA --run_dir runs/new\n```",
        "References": "\n".join(f"- {text}" for text in references) or "None.",
        "License": f"Weights: {escape_markdown(weights_license)}\n\nCode: see `LICENSE`. Data: see `data_license.txt`.",
    }
    readme = (
        f"# {escape_markdown(network)} segmentation model\n\n{escape_markdown(task)}.\n\n"
        "**For research only.** It is not a medical device, and must not guide diagnosis or treatment.\n"
    ) + "".join(f"\n## {heading}\n\n{text}\n" for heading, text in sections.items())
    data_license = f"This bundle holds no data.\n\n{UNSTATED_DATA}\n\nWeights: {weights_license}\n"
    card: Card = {
        "docs/README.md": readme.encode(),
        "docs/data_license.txt": data_license.encode(),
        "name": name,
        "task": task,
        "description": f"{task} with {network}",
        "authors": "Not stated",
        "copyright": "Code: see LICENSE. Weights: see weights_license.",
        "data_source": "Not stated",
        "references": references,
        "weights_license": weights_license,
        f"changelog/{metadata['version']}": "Weights trained with edgeseg",
    }
    if training.validation_dice is not None:
        card["eval_metrics"] = {"validation_mean_dice": round(training.validation_dice, 4)}
    return card
