"""OpenAI's HTTP API. This folder needs the `serve` extra."""
