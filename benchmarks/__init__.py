"""These benchmarks measure speed and memory against peers. Run them from the checkout's root."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
