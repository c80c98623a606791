"""What one request may ask for. docs/serving.md states the same numbers."""

BODY_BYTES = 1 << 20
BODY_BYTES_PER_TOKEN = 32
"""Of a language model's context, on top of `BODY_BYTES`."""
SENTENCE_BODY_BYTES = 4 << 20
BODY_SECONDS = 30
NESTING = 64
SCHEMA_BYTES = 64 << 10
MESSAGES = 2048
TOOLS = 128
CHOICES = 128
STOP_STRINGS = 16
STOP_CHARACTERS = 256
TEXTS = 2048
"""To embed or to rerank."""
STALLED_SECONDS = 60
"""A client that takes no data for so long is dropped, since its sequence holds pages."""
