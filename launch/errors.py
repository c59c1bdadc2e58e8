"""The error for what the user can put right."""


class LaunchError(Exception):
    """The job cannot start. The message gives the cause and the remedy, and needs no traceback."""
