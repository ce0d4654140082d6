"""Unlabelled sites: from `tracks` to an adapted model, and to an identity for each track.

`linking` scores pairs of tracks by `similarity` and `transit` times, builds a dendrogram by
`linkage`, and cuts it for a target `precision`. `fitting` fits a site's projection to the pairs
from `pairing`. `adapt` and `link` are the commands.
"""
