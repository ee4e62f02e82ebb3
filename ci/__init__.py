"""The scripts behind the nox sessions."""
