"""The built-in sweep spaces."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from greyreid.cluster.sweeps.space import SweepSpace

SPACE_DIRECTORY = Path(__file__).parent / "sweeps"


def list_space_names() -> list[str]:
    """Return the built-in spaces' names, for shell completion."""
    return sorted(path.stem for path in SPACE_DIRECTORY.glob("*.yaml"))


def load_space(name_or_path: str) -> "SweepSpace":
    """Load a built-in space by its name, or a YAML file by its path."""
    from greyreid.cluster.sweeps.space import SweepSpace
    from greyreid.core.config.loading import find_yaml_file

    return SweepSpace.from_file(find_yaml_file(name_or_path, SPACE_DIRECTORY))
