"""Run a sweep on one machine, or on a Ray cluster whose nodes share no disk.

The entry point is `connect.connect_cluster`.
"""

import logging

logger = logging.getLogger(__name__)
