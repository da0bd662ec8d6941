import sys

from playhead.cli.main import main

sys.exit(main())
