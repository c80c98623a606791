"""Text to tokens and back, and chat templates. This folder needs the `llm` extra."""
