"""Templates and thumbnails for self-contained HTML pages. Callers compute what a page shows."""
