"""`python -m vllm.entrypoints.openai.run_batch` is `tonnage run-batch`."""

import sys

from tonnage.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["run-batch", *sys.argv[1:]]))
