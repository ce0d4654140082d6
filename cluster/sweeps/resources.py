"""The Ray resources of one trial, on a cluster whose workers may not have started yet."""

import math
from typing import Any

from greyreid.core.runtime.errors import UserError

NodeResources = dict[str, float]

_MAX_CPUS_PER_GPU = 8
_NODE_GROUP_LABEL = "ray.io/node-group"  # KubeRay and Ray's cluster launcher set it
_HEAD_RESOURCE = "node:__internal_head__"


def list_node_resources(ray_nodes: list[dict[str, Any]]) -> list[NodeResources]:
    """Return the resources of the live nodes in `ray.nodes()`.

    The list is empty for a managed cluster that has only a head with no GPU: its workers are
    still to come, and Ray does not publish their types.
    """
    live_nodes = [node for node in ray_nodes if node["Alive"]]
    awaits_workers = all(
        _NODE_GROUP_LABEL in node["Labels"]
        and _HEAD_RESOURCE in node["Resources"]
        and not node["Resources"].get("GPU")
        for node in live_nodes
    )
    return [] if awaits_workers else [node["Resources"] for node in live_nodes]


def get_trial_resources(
    nodes: list[NodeResources], gpus: float | None, workers: int | None, can_grow: bool = True
) -> tuple[dict[str, float], int]:
    """Return one trial's resources, which fit the largest of `nodes`, and its number of ranks.

    Args:
        nodes: The resources of each node. If none has a CPU, trials default to GPUs.
        gpus: `--gpus-per-trial`.
        workers: `--workers`.
        can_grow: Whether GPU nodes may join later, so that trials can wait for them.
    """
    node_gpus, node_cpus = max(((n.get("GPU", 0), n.get("CPU", 0)) for n in nodes), default=(0, 0))
    max_cpus = max((node.get("CPU", 0) for node in nodes), default=0)
    if workers is None:
        workers = max(1, math.ceil(gpus or 0))
    if gpus is None:
        gpus = workers if node_gpus or not max_cpus else 0
    if workers < 1 or not (gpus in (0, workers) or (workers == 1 and 0 < gpus < 1)):
        raise UserError(
            f"--gpus-per-trial {gpus:g} does not fit --workers {workers}; a trial takes no GPU, "
            "one GPU per worker, or a fraction of a GPU with one worker"
        )
    if gpus > node_gpus and (node_gpus or not can_grow):
        raise UserError(
            f"a trial needs {gpus:g} GPUs, and Ray has {node_gpus:g} on its largest node; "
            "reduce --gpus-per-trial or --workers"
        )
    if not gpus:
        cpus = min(workers, max_cpus or workers)
    elif node_gpus:
        cpus = gpus * min(_MAX_CPUS_PER_GPU, node_cpus // node_gpus)
    else:
        cpus = gpus  # one CPU per GPU fits any node type
    return {"cpu": int(cpus) or cpus, "gpu": gpus}, workers
