import sys

from lightning_gradwatch.cli import main

sys.exit(main())
