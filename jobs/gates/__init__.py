"""What staged output must satisfy before anyone sees it."""

import os

os.environ["GX_ANALYTICS_ENABLED"] = "false"  # read when Great Expectations is imported
