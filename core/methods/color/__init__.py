"""Color-Sensitive Re-ID, and CTGAN, which generates its recoloured training images."""
