"""The abalone flow: `pipeline train` with abalone.toml as its config. It takes the same options."""

import sys

from pipeline.cli import main
from pipeline.flows import ABALONE

if __name__ == "__main__":
    main(["train", "--config", str(ABALONE), *sys.argv[1:]])
