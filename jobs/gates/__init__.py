"""The gates: checks that staged output must pass before it is committed."""

import os

os.environ["GX_ANALYTICS_ENABLED"] = "false"  # read when Great Expectations is imported
