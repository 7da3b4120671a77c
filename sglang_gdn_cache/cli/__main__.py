import sys

from sglang_gdn_cache.cli import main

sys.exit(main())
