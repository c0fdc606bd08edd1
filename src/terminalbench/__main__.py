"""`python -m terminalbench` runs `tbench`."""

import sys

from terminalbench.cli.main import main

sys.exit(main())
