import sys

from sglang_xpu.cli import main

sys.exit(main())
