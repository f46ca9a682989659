"""`torch.compile` as a peer, with no way to fall back to eager code unseen."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.harness import Call, MismatchError

#: A call that Inductor leaves to an eager operator. Viewing a tensor as another dtype is no work.
_FALLBACK = re.compile(r"^[^#\n]*?\b(torch\.ops\.(?!aten\.view\.dtype)[\w.]+)\(", re.MULTILINE)


def compiled(function: Callable[..., Any], *arguments: Any) -> Call:
    """A call of `function`, as one graph of generated kernels for exactly these arguments."""
    import torch
    from torch._inductor.utils import run_and_get_code

    # Each compilation of a function counts toward a limit, and slows the guards of the next. An
    # earlier peer of the same case is compiled again by its check, before it is timed.
    torch.compiler.reset()
    call = partial(torch.compile(function, fullgraph=True, dynamic=False), *arguments)
    code = "\n".join(run_and_get_code(call)[1])
    if operators := sorted(set(_FALLBACK.findall(code))):
        raise MismatchError(f"torch.compile runs {', '.join(operators)} eagerly")
    if "cpp_fused" not in code:
        raise MismatchError(f"torch.compile made no kernel for {function.__name__}")
    return call
