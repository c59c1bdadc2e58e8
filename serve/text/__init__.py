"""Between text and tokens: chat templates, tokenizing, incremental decoding and stop strings."""
