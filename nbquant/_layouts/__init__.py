"""Byte layouts, declared once for every device. A new one is a `Layout` and a line here."""

from nbquant._layouts.gguf import Q8, Centered, Mxfp4, Offset
from nbquant._layouts.layout import Layout
from nbquant._layouts.rowwise import Rowwise8, RowwiseNarrow

BY_NAME: dict[str, Layout] = {
    "rowwise8": Rowwise8(8),
    "rowwise4": RowwiseNarrow(4),
    "rowwise2": RowwiseNarrow(2),
    "q8_0": Q8(8),
    "q4_0": Centered(4),
    "q4_1": Offset(4),
    "q5_0": Centered(5),
    "q5_1": Offset(5),
    "mxfp4": Mxfp4(4),
}
