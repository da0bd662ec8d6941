"""`python -m playhead.launch_server`: `playhead serve`, on SGLang's port by default."""

import sys

from playhead.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]], default_port=30000))
