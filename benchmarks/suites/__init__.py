"""Times nbquant beside its peers. Each module here is a suite: its `cases()` yields `Case`s."""
