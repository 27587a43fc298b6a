"""The cache directory. Its contents are rebuilt on demand, so it is safe to delete."""

import os
from pathlib import Path

import platformdirs


def get_cache_directory() -> Path:
    return Path(os.environ.get("EDGESEG_CACHE") or platformdirs.user_cache_dir("edgeseg"))
