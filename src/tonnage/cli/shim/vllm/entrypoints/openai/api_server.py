"""`python -m vllm.entrypoints.openai.api_server` is `tonnage serve`."""

import sys

from tonnage.cli.main import main
from tonnage.cli.vllm_names import mount_metrics

__all__ = ["mount_metrics"]

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))
