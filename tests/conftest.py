import os
import tempfile

from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Generated code goes to a folder of this run's own, which its child processes inherit.
if "REQUANT_CACHE" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="requant-tests-")
    os.environ["REQUANT_CACHE"] = _cache.name
