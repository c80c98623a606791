"""Embedding and reranking models, laid out as sentence-transformers saves them."""
