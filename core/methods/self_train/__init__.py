"""Self-training on a site's unlabelled tracks, with pseudo-labels from linking."""
