"""`python -m serve` and `torchrun -m serve`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # `-m` puts the working directory first, where a user's own `model.py` would shadow ours.
    if Path.cwd() != Path(__file__).resolve().parents[1]:
        sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path.cwd()]

    from serve.main import main

    main()
