"""Byte layouts, declared once for every device. A new one is a file and a line here."""

from nbquant._layouts import gguf, kquants, rowwise
from nbquant._layouts.encoders import Encoder
from nbquant._layouts.search import search_for

#: Each encoder holds the layout that it writes.
BY_NAME: dict[str, Encoder] = {
    "rowwise8": rowwise.WideEncoder(rowwise.Rowwise(8)),
    "rowwise4": rowwise.NarrowEncoder(rowwise.Rowwise(4)),
    "rowwise2": rowwise.NarrowEncoder(rowwise.Rowwise(2)),
    "q8_0": gguf.Q8Encoder(gguf.Q8()),
    "q4_0": gguf.CenteredEncoder(gguf.Centered(4)),
    "q4_1": gguf.OffsetEncoder(gguf.Offset(4)),
    "q5_0": gguf.CenteredEncoder(gguf.Centered(5)),
    "q5_1": gguf.OffsetEncoder(gguf.Offset(5)),
    "mxfp4": gguf.Mxfp4Encoder(gguf.Mxfp4()),
    "q2_k": search_for(kquants.Q2K()),
    "q3_k": search_for(kquants.Q3K()),
    "q4_k": search_for(kquants.OffsetK(4)),
    "q5_k": search_for(kquants.OffsetK(5)),
    "q6_k": search_for(kquants.Q6K()),
    "iq4_nl": search_for(gguf.Iq4Nl()),
    "iq4_xs": search_for(kquants.Iq4Xs()),
}
