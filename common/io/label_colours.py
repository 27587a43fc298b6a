"""The colour of each label, shared by previews, colour tables, DICOM SEG and the NIfTI header."""

from ..labels import Labels

Colour = tuple[int, int, int]

# Green is reserved for reference masks, so no prediction has it.
COLOURS = [
    (255, 200, 0), (0, 190, 255), (255, 90, 200), (255, 110, 40), (170, 130, 255), (190, 255, 60),
    (255, 50, 70), (120, 255, 235), (70, 110, 255), (255, 180, 160), (190, 150, 70), (200, 40, 255),
]  # fmt: skip


def get_label_colours(labels: Labels) -> dict[str, Colour]:
    return {label: COLOURS[index % len(COLOURS)] for index, label in enumerate(labels)}
