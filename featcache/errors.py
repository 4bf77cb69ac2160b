"""The errors that featcache raises on purpose. Each message names the cause and what to do next."""


class Error(Exception):
    """Base of every featcache error. The command line prints its message, without a traceback, and exits 1."""


class UsageError(Error, ValueError):
    """An argument, a setting or a job that cannot be used as given. The command line exits 2."""


class CacheError(Error):
    """A path holds no cache, a cache without a manifest, or a cache of a newer format."""


class BuildError(Error):
    """A build stopped, or left the cache incomplete. What was finished is kept."""


class CorruptError(Error):
    """A file of the cache is damaged, cut off or missing."""


class StorageError(Error):
    """The disk or the object store refused a request, or stopped answering."""


class GivesMany(UsageError):
    """A plain function returned several samples for a row. The build catches this, and restarts expecting that."""
