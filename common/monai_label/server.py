"""Starts the MONAI Label server."""

import json
import os
import socket
import tempfile
from importlib.util import find_spec
from pathlib import Path

from ..errors import InputError
from ..io.paths import RASTER_EXTENSIONS, VOLUME_EXTENSIONS
from .app_directory import prepare_app
from .authentication import TokenMiddleware, resolve_token, restrict_redirected_output

HOST = "127.0.0.1"


def list_study_patterns() -> list[str]:
    """Label's patterns are case-sensitive, and the last match gives the extension. A `.seg.nrrd` is never a study."""
    extensions = sorted({*RASTER_EXTENSIONS, *VOLUME_EXTENSIONS} - {".seg.nrrd"}, key=lambda text: (len(text), text))
    return [f"*{spelling}" for extension in extensions for spelling in (extension, extension.upper())]


def start_server(bundles: list[Path], studies: Path, app: Path, port: int, token: str | None = None) -> None:
    """Serve `bundles` at `http://127.0.0.1:<port>/<token>`. `token` is None for a random one, and "" for none."""
    if not studies.is_dir():
        raise InputError(f"no directory of studies at {studies}")
    token = resolve_token(token)
    if find_spec("monailabel") is None:
        raise InputError("MONAI Label is not installed in this environment: docs/monai-label.md has the commands")
    try:
        socket.create_server((HOST, port)).close()
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on port {port} ({error}): choose another with --port") from error
    if token:
        restrict_redirected_output()
    prepare_app(bundles, app)
    # Label reads these on import, and passes them to its training processes.
    os.environ.setdefault("MONAI_LABEL_DATASTORE_FILE_EXT", json.dumps(list_study_patterns()))
    os.environ.setdefault("MONAI_LABEL_SESSION_PATH", str(app / "sessions"))
    os.environ["HF_HUB_OFFLINE"] = "1"
    from monailabel.main import Main

    from .app import server

    label = Main()
    options = ["--app", str(app), "--studies", str(studies), "--host", HOST, "--port", str(port), "--workers", "1"]
    options += ["--conf", "models", "/".join(bundle.name for bundle in bundles)]
    arguments = label.args_parser().parse_args(["start_server", *options])
    # Passed as an object, so that the token is in no process argument or log.
    arguments.uvicorn_app = TokenMiddleware(server, token) if token else server
    print(f"MONAI Label server URL: http://{HOST}:{port}/{token}".rstrip("/"), flush=True)
    # Label writes uploaded images and masks to temporary files that are world-readable. This directory has mode 700.
    with tempfile.TemporaryDirectory(prefix="edgeseg-") as temporary_directory:
        tempfile.tempdir = os.environ["TMPDIR"] = temporary_directory
        label.action_start_server(arguments)
