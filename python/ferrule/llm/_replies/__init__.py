"""The markup in which each family of models writes its reasoning and its tool calls: parsers, and grammars."""
