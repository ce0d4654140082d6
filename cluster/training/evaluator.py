"""Embedding and evaluation during a run, distributed over the ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from greyreid.cluster.exit_codes import Stopped
from greyreid.cluster.training.watchdog import Watchdog
from greyreid.core.data.splits import group_by_source
from greyreid.core.data.table import ImageTable
from greyreid.core.evaluation.evaluator import score_embeddings
from greyreid.core.evaluation.metrics import merge_summaries
from greyreid.core.gallery.embeddings import Embeddings
from greyreid.core.inference.model import Model
from greyreid.core.runtime import ranks
from greyreid.core.runtime.progress import show_progress

_CHUNK_SIZES = {"cpu": 256, "cuda": 16_384}  # images per rank between two watchdog polls


@dataclass(frozen=True)
class DistributedEvaluator:
    """All ranks must make the same calls. Each call returns with the watchdog's timeout paused.

    With `is_interruptible`, a stop signal raises `Stopped`. Set it only if a checkpoint already
    holds all of the run's progress.
    """

    model: Model
    watchdog: Watchdog
    is_interruptible: bool = False

    def embed_paths(self, paths: Sequence[str] | np.ndarray) -> np.ndarray:
        """Return the L2-normalised features [N, D] of the N images in `paths`, on every rank."""
        paths = np.asarray(paths, object)
        chunks = [np.empty((0, self.model.embedding_dim), np.float32)]
        chunk_size = _CHUNK_SIZES[self.model.device.type] * ranks.get_world_size()
        with show_progress(None, "embedding", total=len(paths), leave=False) as progress_bar:
            for start in range(0, len(paths), chunk_size):
                local_paths = ranks.share(paths[start : start + chunk_size])
                with ranks.fail_on_all_ranks():
                    local_features = self.model.embed(local_paths, quiet=True)
                chunks.append(ranks.gather_shards(local_features))
                progress_bar.update(len(chunks[-1]))
                if self.watchdog.poll_stop() and self.is_interruptible:
                    raise Stopped("stopped during evaluation; the same command resumes")
        self.watchdog.pause_timeout()
        return np.concatenate(chunks)

    def evaluate_retrieval(self, query: ImageTable, gallery: ImageTable) -> dict[str, Any]:
        """Return the retrieval metrics, computed within each dataset and then averaged."""
        galleries, scores = group_by_source(gallery), {}
        for source, source_query in group_by_source(query).items():
            tables = source_query, galleries[source]
            features = np.split(
                self.embed_paths(ImageTable.concat_rows(tables).paths), [len(source_query)]
            )
            query_embeddings, gallery_embeddings = map(Embeddings, features, tables)
            scores[source] = score_embeddings(
                query_embeddings, gallery_embeddings, device=self.model.device
            ).compute_summary()
        return merge_summaries(scores)
