"""String normalization."""

import unicodedata


def normalize_name(name: str) -> str:
    """Normalize Unicode and case, as macOS and Windows do to compare file names."""
    return unicodedata.normalize("NFC", name).casefold()
