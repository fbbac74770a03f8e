"""Score a checkpoint: ``python scripts/evaluate.py CHECKPOINT [key=value ...]``."""

import argparse
import sys
from pathlib import Path

from deepkoop.cli import main

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Score a checkpoint and redraw its figures.")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("overrides", nargs="*", help="such as data=file data.path=test.csv")
    arguments = parser.parse_args()
    escaped_path = arguments.checkpoint.as_posix().replace("'", r"\'")
    sys.argv[1:] = ["task=evaluate", f"checkpoint='{escaped_path}'", *arguments.overrides]
    main()
