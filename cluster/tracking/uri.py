"""Resolve the MLflow tracking URI of a run or sweep."""

import os
from pathlib import Path
from urllib.parse import quote


def get_tracking_uri(directory: Path, configured_uri: str | None) -> str:
    """Return `configured_uri`, else `MLFLOW_TRACKING_URI`, else `mlflow.db` beside `directory`."""
    database_path = quote(str(directory.absolute().parent / "mlflow.db"), errors="surrogateescape")
    return configured_uri or os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{database_path}"
