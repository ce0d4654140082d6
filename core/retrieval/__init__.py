"""Operations on feature tensors: cosine similarity, nearest neighbours and re-ranking."""
