"""The indexer's scores."""
