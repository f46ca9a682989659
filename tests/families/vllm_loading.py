"""Loads a checkpoint with vLLM's config parser, model classes and weight loader, on the CPU.

Its kernels need a GPU, so their choice is mocked and nothing is multiplied. The parameters that
they would be given are decoded here, and compared with those that vLLM loads from the source.
"""

import contextlib
import importlib
import pkgutil
import re
from unittest import mock

import torch
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from vllm import distributed
from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.quantization import compressed_tensors, mxfp4
from vllm.model_executor.model_loader import get_model_loader
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

from tests.families.loading import Source, is_close, tolerance_of

_KERNEL_CHOICE = re.compile(r"(choose|init)_\w+_kernel|select_\w+_backend")
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def start(scratch):
    """One rank, which meets itself through a file."""
    # Whatever the loader leaves unfilled is then NaN.
    torch.use_deterministic_algorithms(True)
    # It asks for the kernels of the CPU, which are in another wheel.
    type(current_platform).check_and_update_config = lambda *arguments: None
    prefix = f"{compressed_tensors.__name__}."
    schemes = [found.name for found in pkgutil.walk_packages(compressed_tensors.__path__, prefix)]
    for scheme in (*schemes, mxfp4.__name__):
        with contextlib.suppress(ImportError):
            module = importlib.import_module(scheme)
            for name in filter(_KERNEL_CHOICE.fullmatch, vars(module)):
                setattr(module, name, _no_backend if name.endswith("backend") else _no_kernel)
    with set_current_vllm_config(VllmConfig()):
        distributed.init_distributed_environment(1, 0, f"file://{scratch}/rank", 0, "gloo")
        distributed.initialize_model_parallel()


def _no_kernel(*arguments, **options):
    return mock.MagicMock(__name__="kernel")


def _no_backend(*arguments, **options):
    return mock.MagicMock(), mock.MagicMock()


def build(folder, load_weights=True):
    model_config = ModelConfig(
        str(folder),
        skip_tokenizer_init=True,
        dtype="bfloat16",
        enforce_eager=True,
        max_model_len=64,
    )
    quantization = VllmConfig._get_quantization_config(model_config, VllmConfig().load_config)
    config = VllmConfig(model_config=model_config, quant_config=quantization)
    loader = get_model_loader(config.load_config)
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), torch.no_grad():
        model = loader.create_model(config, model_config)
        if load_weights:
            loader.load_weights(model, model_config)
    return model


class VllmSource(Source):
    runtime = "vLLM"

    def _open(self):
        return dict(build(self.folder).named_parameters(remove_duplicate=False))

    def compare(self, folder, summary):
        model, tolerance = build(folder), tolerance_of(summary)
        loaded = dict(model.named_parameters(remove_duplicate=False))
        for name, weight in self.original.items():
            found = _decoded(loaded, name, weight.shape)
            assert is_close(found.nan_to_num(), weight.nan_to_num(), tolerance), f"{name} differs"
        return "weights"


def _decoded(parameters, name, shape):
    if (scale := parameters.get(f"{name}_scale")) is None:
        return parameters[name].data
    rows, columns = shape[:-1].numel(), shape[-1]
    codes = parameters.get(f"{name}_packed", parameters.get(name)).data.flatten(0, -2)
    scale = scale.data.flatten(0, -2)
    scale = 2 ** (scale.float() - 127) if scale.dtype == torch.uint8 else scale.float()
    if codes.dtype == torch.int32:
        bits = 32 * codes.shape[1] // columns
        codes = unpack_from_int32(codes, bits, torch.Size((rows, columns)))
        if (zeros := parameters.get(f"{name}_zero_point")) is not None:
            zeros = unpack_from_int32(zeros.data.flatten(0, -2), bits, scale.shape, packed_dim=0)
            codes = codes.float() - zeros.repeat_interleave(columns // zeros.shape[1], 1)
    elif codes.dtype == torch.uint8:
        nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(1).long()
        codes = _E2M1[nibbles & 7] * (1 - nibbles // 8 * 2)
    if (divisors := parameters.get(f"{name}_global_scale")) is not None:
        # A kernel takes one for each matrix, however many layers are fused into it.
        divisors = divisors.data.reshape(shape[:-2].numel(), -1).amax(1, keepdim=True)
        scale = scale / divisors.repeat_interleave(shape[-2], 0)
    if len(scale) < rows:
        scale = scale.repeat_interleave(128, 0)[:rows].repeat_interleave(128, 1)[:, :columns]
    return (codes.float() * scale.repeat_interleave(columns // scale.shape[1], 1)).reshape(shape)
