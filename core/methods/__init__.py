"""Training methods. Each defines its batches and losses, and one loop trains them all."""

from typing import TYPE_CHECKING

from greyreid.core.runtime.lazy import make_lazy_exports

if TYPE_CHECKING:
    from greyreid.core.methods.frozen import Frozen as Frozen
    from greyreid.core.methods.method import Batch as Batch
    from greyreid.core.methods.method import Method as Method
    from greyreid.core.methods.method import Phase as Phase

__all__, __getattr__ = make_lazy_exports(
    __name__,
    Batch="method:Batch",
    Frozen="frozen:Frozen",
    Method="method:Method",
    Phase="method:Phase",
)
