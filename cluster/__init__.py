"""Training and sweeps, on one device or a cluster, with DeepSpeed, Ray and MLflow."""

from typing import TYPE_CHECKING

from greyreid.core.runtime.lazy import make_lazy_exports

if TYPE_CHECKING:
    from greyreid.cluster.training.job import train as train

__all__, __getattr__ = make_lazy_exports(__name__, train="training.job:train")
