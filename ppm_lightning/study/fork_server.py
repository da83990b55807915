"""The fork server's first preloaded module, which speeds up its start and exit."""

import atexit
import gc
import os

gc.disable()  # The server only imports modules, which leaves no garbage.
os.register_at_fork(before=gc.freeze, after_in_child=gc.enable)
atexit.register(os._exit, 0)  # Skip PyTorch's slow teardown, which the parent process would wait for.
