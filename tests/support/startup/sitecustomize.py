"""On the PYTHONPATH of each Python that a test starts.

A third of such a short program's time would go on collecting garbage, while it imports and as it ends.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
