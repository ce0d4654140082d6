"""GreyReID: its settings, its two-stream network and its losses."""

from typing import TYPE_CHECKING

from greyreid.core.runtime.lazy import make_lazy_exports

if TYPE_CHECKING:
    from greyreid.core.methods.greyreid.method import GreyReID as GreyReID

__all__, __getattr__ = make_lazy_exports(__name__, GreyReID="method:GreyReID")
