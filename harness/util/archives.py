"""Limits on the expansion of zip archives (bundles and FMUs), which may come from someone else."""

MAX_MEMBERS = 100_000
MAX_EXPANDED_BYTES = 16 * 2**30
MAX_EXPANSION = 250  # times the archive's size; deflate at level 1 stays below that, even for zeros
ALWAYS_ALLOWED_BYTES = 32 * 2**20


def allowed_expansion_bytes(archive_bytes: int) -> int:
    """Return the largest expanded size that is accepted for an archive of the given size."""
    return min(MAX_EXPANDED_BYTES, max(MAX_EXPANSION * archive_bytes, ALWAYS_ALLOWED_BYTES))
