"""The benchmark: reference workloads for any OpenAI-compatible server."""
