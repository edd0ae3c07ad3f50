"""How far a compressed file may expand."""

MAX_MEMBERS = 100_000
MAX_EXPANDED_BYTES = 16 * 2**30
MAX_EXPANSION = 250  # times the archive's size; deflate at level 1 stays below that, even for zeros
ANY_ARCHIVE_MAY_HOLD_BYTES = 32 * 2**20


def allowed_expansion_bytes(archive_bytes: int) -> int:
    return min(MAX_EXPANDED_BYTES, max(MAX_EXPANSION * archive_bytes, ANY_ARCHIVE_MAY_HOLD_BYTES))
