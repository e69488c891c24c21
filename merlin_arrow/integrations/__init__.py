"""Loaders in the forms that frameworks' own input pipelines take, and pipelines on Ray."""
