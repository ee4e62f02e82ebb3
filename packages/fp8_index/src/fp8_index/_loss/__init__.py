"""The loss that trains the indexer."""
