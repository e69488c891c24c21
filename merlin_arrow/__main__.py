"""`python -m merlin_arrow` is the `merlin-arrow` command."""

import sys

from merlin_arrow.cli import main

if __name__ == "__main__":
    sys.exit(main())
