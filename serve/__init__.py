"""The server: HTTP, scheduling and the step loop."""
