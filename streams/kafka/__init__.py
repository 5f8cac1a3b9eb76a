"""Connecting to Kafka, publishing to it and reading it back."""
