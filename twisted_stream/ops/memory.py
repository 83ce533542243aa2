"""Memory settings for a process that does nothing but run a service."""

import gc

_DEFAULT_GC_THRESHOLDS = (700, 2000)
_GC_THRESHOLD = 10_000
_REUSED_BLOCK = 16 * 1024 * 1024


def tune_memory() -> None:
    """Call once the imports are done. It affects the whole process."""
    # At its default pace the collector scans every burst of live messages, and finds nothing.
    gc.freeze()
    young, *older = gc.get_threshold()
    if young in _DEFAULT_GC_THRESHOLDS:
        gc.set_threshold(_GC_THRESHOLD, *older)
    # glibc keeps freed memory up to twice the largest block that it has seen freed. Without this
    # it would return large bodies' pages after each receive, and fault them in for the next.
    bytes(_REUSED_BLOCK)
