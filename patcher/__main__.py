"""`python -m patcher`."""

import sys

from patcher._cli import main

if __name__ == "__main__":
    sys.exit(main())
