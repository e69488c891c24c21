"""Loaders in the forms that frameworks' own input pipelines take."""
