"""OpenAI's Responses API without its stored state, as a translation of chat."""
