"""Declares the imported network to the registry, as a method's `settings.py` does."""

from greyreid.core.config.registry import NetworkEntry

NETWORKS = {
    "imported": NetworkEntry(
        "greyreid.core.inference.imported.network:ImportedNetwork", finetuning=None
    )
}
