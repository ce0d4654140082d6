"""Registry entries of GreyReID. It uses the shared settings, whose defaults are the paper's."""

from greyreid.core.config.registry import MethodEntry, NetworkEntry
from greyreid.core.config.schema import Config

METHODS = {"greyreid": MethodEntry(f"{__package__}.method:GreyReID", Config)}
NETWORKS = {"streams": NetworkEntry(f"{__package__}.network:StreamNetwork", finetuning={})}
