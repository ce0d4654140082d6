"""Detects mistakes in a method that would otherwise go unnoticed or fail obscurely."""

import difflib
from collections import deque
from collections.abc import Collection, Iterator
from itertools import islice

from torch import Tensor, nn

from greyreid.cluster.training.schedule import PhaseSchedule
from greyreid.core.config.options import TrackedOptions, find_string_literals
from greyreid.core.methods import Method
from greyreid.core.runtime import ranks
from greyreid.core.runtime.errors import UserError, format_item_list, join_lines
from greyreid.core.runtime.logs import get_logger

logger = get_logger(__name__)

_MAX_CONTAINER_ITEMS = 256  # a sampler holds one array per identity


def validate_sharding(method: Method) -> None:
    """Raise `UserError` if `method` does not support the ZeRO stage or the world size."""
    config, world_size = method.config, ranks.get_world_size()
    if config.cluster.zero_stage > method.max_zero_stage:
        raise UserError(
            f"{config.method} does not support cluster.zero_stage={config.cluster.zero_stage}; "
            f"set cluster.zero_stage={method.max_zero_stage} or less"
        )
    for key, (identity_count, instance_count) in method.batch_sizes.items():
        if identity_count * instance_count % world_size:
            candidates = range(2, identity_count + 2 * world_size + 1)
            valid_counts = [n for n in candidates if n * instance_count % world_size == 0]
            nearest = sorted(sorted(valid_counts, key=lambda n: abs(n - identity_count))[:2])
            raise UserError(
                f"a batch of {identity_count} × {instance_count} images does not divide among "
                f"{world_size} ranks; set {key} to {' or '.join(map(str, nearest))}"
            )


def validate_phases(method: Method) -> None:
    """Raise `UserError` if a phase of `method` is invalid, or conflicts with another."""
    config, names = method.config, [phase.name for phase in method.phases]
    owners: dict[Tensor, str] = {}
    for phase in method.phases:
        if names.count(phase.name) > 1:
            raise UserError(f"{config.method} has several phases named {phase.name}; rename one")
        PhaseSchedule.from_phase(phase, config)
        for name, weight in nn.ModuleDict(phase.modules).named_parameters():
            owner = owners.setdefault(weight, phase.name)
            # Each engine would move the weight into its own flat partition.
            if owner != phase.name and weight.requires_grad and config.cluster.zero_stage:
                raise UserError(
                    f"phases {owner} and {phase.name} both train {name}, which "
                    f"cluster.zero_stage={config.cluster.zero_stage} does not support; "
                    "set cluster.zero_stage=0"
                )


def require_options_read(method: Method, options: TrackedOptions) -> None:
    """Raise `UserError` for `options` that no rank has read, and that `method` never mentions.

    A key that is a string literal in the method's code may be read by a later phase or round.
    """
    if not (unread_keys := _gather_unread_keys(options)):
        return
    classes = [type(method), type(method.network), type(method.config)]
    literals = set(find_string_literals([*classes, *(phase.losses for phase in method.phases)]))
    messages = []
    for key, requested_keys in unread_keys.items():
        if not {key, key.rpartition(".")[2]} & literals:
            nearest = difflib.get_close_matches(key, requested_keys, n=1)
            advice = f"did you mean {nearest[0]}?" if nearest else "remove it."
            messages.append(
                f"{method.config.method} did not read {key} in its first step; {advice}"
            )
    if messages:
        raise UserError(join_lines([*messages, "If a later step needs it, read it in __init__."]))


def report_unread_options(method: Method, options: TrackedOptions) -> None:
    """Warn of the `options` that no rank has read in the whole run."""
    if unread_keys := _gather_unread_keys(options):
        logger.warning(f"{method.config.method} never read {', '.join(unread_keys)}")


def require_parameters_optimized(
    method: Method, optimized: Collection[Tensor], loss: Tensor
) -> None:
    """Raise `UserError` if `loss` has a gradient for a parameter that is not in `optimized`."""
    if not (leaves := [leaf for leaf in _find_leaves(loss) if leaf not in optimized]):
        return
    names = _name_tensors(method)
    # An unnamed plain tensor is a temporary, such as the input of a gradient penalty.
    descriptions = [
        names.get(leaf, f"a parameter of shape {list(leaf.shape)}")
        for leaf in leaves
        if leaf in names or isinstance(leaf, nn.Parameter)
    ]
    if descriptions:
        heading = (
            f"{method.config.method} has parameters that get gradients, but that no phase trains. "
            "List each in a Phase's modules from the start (a bare one in an nn.ParameterList), "
            "or call requires_grad_(False) on it:"
        )
        raise UserError(format_item_list(heading, sorted(descriptions)))


def _gather_unread_keys(options: TrackedOptions) -> dict[str, list[str]]:
    first, *others = ranks.all_gather_objects(options.list_unread_keys())
    return {key: first[key] for key in first if all(key in other for other in others)}


def _find_leaves(loss: Tensor) -> Iterator[Tensor]:
    """Yield the tensors in which a backward pass from `loss` accumulates gradients."""
    pending, visited = [loss.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in visited:
            visited.add(node)
            pending += [source for source, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


def _name_tensors(method: Method) -> dict[Tensor, str]:
    """Map the tensors that are reachable from `method` to their shortest attribute paths."""
    attributes = {**vars(type(method)), **vars(method)}
    pending = deque((f"self.{name}", value) for name, value in attributes.items())
    names, visited_ids = {}, set()
    while pending:
        path, value = pending.popleft()
        if id(value) in visited_ids:
            continue
        visited_ids.add(id(value))
        if isinstance(value, Tensor):
            names[value] = path
        elif isinstance(value, nn.Module):
            members = vars(value) | value._modules | value._parameters
            pending += ((f"{path}.{name}", member) for name, member in members.items())
        elif isinstance(value, list | tuple | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            pending += ((f"{path}[{k!r}]", item) for k, item in islice(items, _MAX_CONTAINER_ITEMS))
    return names
