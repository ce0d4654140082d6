"""Galleries: the features and labels that a search ranks.

| Layer | Modules |
|---|---|
| Public interface | `gallery`, `opening`, `ingest`, `query`, `maintenance` |
| Adding rows | `writer`, `relocation`, `sources`, `inputs`, `working_copy` |
| Searching | `ranking`, `filters`, `knn` |
| Removing rows | `removal`, `selection`, `ambiguity`, `missing`, `crops`, `tombstones` |
| `.npz` files | `embeddings`, `npz_reader`, `serialization` |
| Storage | `store`, `lookup`, `transaction`, `database`, `vectors`, `migration` |

Labels are rows of a SQLite database, and features are slots of memory-mapped files. An `.npz` file
is loaded into a store in memory. Only `database`, `store`, `lookup` and `transaction` contain SQL.
"""
