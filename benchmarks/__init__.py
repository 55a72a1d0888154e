"""Speed and memory, as ratios within one run. See docs/performance.md."""

import ctypes
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

# Before any framework starts: one heap that keeps what is freed, as a GPU allocator does.
# Otherwise CPU times are mostly page faults, and private pools hide temporaries from the peak.
os.environ.setdefault("TF_ONEDNN_USE_SYSTEM_ALLOCATOR", "1")
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
for _option, _value in ((_M_TRIM_THRESHOLD, -1), (_M_MMAP_MAX, 0), (_M_ARENA_MAX, 1)):
    ctypes.CDLL(None).mallopt(_option, _value)
