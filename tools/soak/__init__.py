"""Mixed traffic for a long time, with checks on answers, pages and memory."""
