"""Beam search, sampling and minimum Bayes risk reranking, over one step function."""
