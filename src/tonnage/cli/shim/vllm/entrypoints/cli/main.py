"""What a real vLLM's own `vllm` script imports and calls, when a launch line names that script by its path."""

import sys

from tonnage.cli.main import main

__all__ = ["main"]

if __name__ == "__main__":
    sys.exit(main())
