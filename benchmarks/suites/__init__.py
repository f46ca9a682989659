"""Times nbquant beside its peers. Each module here is a suite: its `cases()` yields `Case`s."""

#: In these, another library's call must come with a check. They make the README's summary.
PEER_SUITES = ("affine", "formats", "layers", "small", "frameworks")


def time_unit(suite: str) -> tuple[str, float]:
    """Its symbol, and how many make a second."""
    return ("µs", 1e6) if suite == "small" else ("ms", 1e3)
