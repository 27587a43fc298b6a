"""Label names and colours as the text files that 3D Slicer and ITK-SNAP import."""

from ..io.label_colours import get_label_colours
from ..labels import Labels


def format_colour_tables(labels: Labels) -> dict[str, str]:
    """Return the text of each colour table by file name. The two viewers order their columns differently."""
    slicer_lines = ["# Color table file labels.ctbl", f"# {max(labels.values()) + 1} values", "0 Background 0 0 0 0"]
    itksnap_lines = ["# ITK-SnAP Label Description File", "# IDX R G B A VIS MSH LABEL", '0 0 0 0 0 0 0 "Clear Label"']
    for label, (red, green, blue) in sorted(get_label_colours(labels).items(), key=lambda item: labels[item[0]]):
        # Neither format has escapes: Slicer splits a line at whitespace, and ITK-SNAP ends a name at a double quote.
        name = "".join(character if character.isprintable() else " " for character in label).replace('"', "'")
        slicer_lines.append(f"{labels[label]} {name.replace(' ', '_')} {red} {green} {blue} 255")
        itksnap_lines.append(f'{labels[label]} {red} {green} {blue} 1 1 1 "{name}"')
    return {"labels.ctbl": "\n".join(slicer_lines) + "\n", "labels_itksnap.txt": "\n".join(itksnap_lines) + "\n"}
