"""Between text and tokens: chat templates, decoding, stop strings, reasoning and tool calls."""
