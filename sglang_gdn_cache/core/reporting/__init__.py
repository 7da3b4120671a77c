"""Why a request missed: its report, the evidence for it, and the cache's counts."""
