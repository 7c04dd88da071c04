"""How long the stress tests run. One round of all takes about 4 minutes, and further rounds try further cases."""

import os

ROUNDS = int(os.environ.get("NIELS_GPT_STRESS_ROUNDS", "1"))
