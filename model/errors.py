class ModelError(Exception):
    """The model cannot be served as asked. The message gives the cause and the remedy."""
