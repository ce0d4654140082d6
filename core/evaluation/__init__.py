"""Measures a model on labelled data.

| Module | Holds |
|---|---|
| `protocol` | Which gallery images are a query's true matches, and which are ignored |
| `metrics` | mAP, CMC and mINP |
| `leakage` | The selection of identities that a model was not fitted on |
| `evaluator` | `evaluate` |
| `calibration` | `calibrate`, and the threshold for a false-accept rate per pair |
| `open_set` | The threshold for a false-accept rate per search |
| `intervals`, `cross_validation` | Calibration's confidence intervals and out-of-sample features |
| `model_report`, `camera_pairs` | `write_report` |
"""
