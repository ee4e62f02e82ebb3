"""From the indexer's projections to its FP8 queries and cached keys."""
