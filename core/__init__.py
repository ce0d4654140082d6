"""Data, models, methods and retrieval. This package imports no DeepSpeed, Ray or MLflow."""

from typing import TYPE_CHECKING

from greyreid.core.runtime.lazy import make_lazy_exports

if TYPE_CHECKING:
    from greyreid.core.data.indexing import index_folder as index_folder
    from greyreid.core.data.video.cropping import crop_tracks as crop_tracks
    from greyreid.core.evaluation.calibration import calibrate as calibrate
    from greyreid.core.evaluation.evaluator import evaluate as evaluate
    from greyreid.core.evaluation.model_report import write_report as write_report
    from greyreid.core.export.onnx_file import export_onnx as export_onnx
    from greyreid.core.gallery.embeddings import Embeddings as Embeddings
    from greyreid.core.gallery.gallery import Gallery as Gallery
    from greyreid.core.gallery.ingest import build_gallery as build_gallery
    from greyreid.core.gallery.maintenance import list_gallery as list_gallery
    from greyreid.core.gallery.maintenance import remove_from_gallery as remove_from_gallery
    from greyreid.core.gallery.opening import open_gallery as open_gallery
    from greyreid.core.gallery.query import Track as Track
    from greyreid.core.gallery.query import compare as compare
    from greyreid.core.gallery.query import search as search
    from greyreid.core.inference.imported.importing import import_model as import_model
    from greyreid.core.inference.model import load_model as load_model
    from greyreid.core.runtime import ranks as ranks
    from greyreid.core.runtime.errors import UserError as UserError
    from greyreid.core.runtime.memory import keep_freed_memory as keep_freed_memory
    from greyreid.core.sites.adapt import adapt as adapt
    from greyreid.core.sites.link import link as link

__all__, __getattr__ = make_lazy_exports(
    __name__,
    Embeddings="gallery.embeddings:Embeddings",
    Gallery="gallery.gallery:Gallery",
    Track="gallery.query:Track",
    UserError="runtime.errors:UserError",
    adapt="sites.adapt:adapt",
    build_gallery="gallery.ingest:build_gallery",
    calibrate="evaluation.calibration:calibrate",
    compare="gallery.query:compare",
    crop_tracks="data.video.cropping:crop_tracks",
    evaluate="evaluation.evaluator:evaluate",
    export_onnx="export.onnx_file:export_onnx",
    import_model="inference.imported.importing:import_model",
    index_folder="data.indexing:index_folder",
    keep_freed_memory="runtime.memory:keep_freed_memory",
    link="sites.link:link",
    list_gallery="gallery.maintenance:list_gallery",
    load_model="inference.model:load_model",
    open_gallery="gallery.opening:open_gallery",
    remove_from_gallery="gallery.maintenance:remove_from_gallery",
    search="gallery.query:search",
    write_report="evaluation.model_report:write_report",
    ranks="runtime.ranks",
)
