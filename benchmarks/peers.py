"""Imports single modules of fast-reid and torchreid, whose `__init__.py` files fail to import."""

import importlib
import sys
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any


def _import_submodule(package: str, directory: str, name: str) -> Any:
    """Import `package/directory/name` without running any `__init__.py` above it."""
    if (spec := find_spec(package)) is None or spec.origin is None:
        raise ImportError(f"{package} is not installed; `make benchmarks` installs the peers")
    stub_package = ModuleType(f"{package}_{directory.replace('/', '_')}")
    stub_package.__path__ = [str(Path(spec.origin).parent / directory)]
    sys.modules.setdefault(stub_package.__name__, stub_package)
    return importlib.import_module(f"{stub_package.__name__}.{name}")


def load_fastreid_evaluator() -> Any:
    import numpy as np
    import pyximport

    pyximport.install(setup_args={"include_dirs": np.get_include()}, language_level=2)
    return _import_submodule("fastreid", "evaluation/rank_cylib", "rank_cy").evaluate_cy


def load_fastreid_triplet() -> Any:
    return _import_submodule("fastreid", "modeling/losses", "triplet_loss").triplet_loss


def load_torchreid_reranking() -> Any:
    return _import_submodule("torchreid", "reid/utils", "rerank").re_ranking
