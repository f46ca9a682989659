"""Learns vLLM's architectures, and tries the cases on those of the main families."""

import contextlib
import json
import re
import tempfile
from dataclasses import astuple
from pathlib import Path
from unittest import mock

from safetensors.torch import load_file, save_file
from vllm.model_executor.models import registry

from nbquant.checkpoint import _families
from nbquant.checkpoint._modules import FUSED, Architecture
from nbquant.checkpoint._tensor import Tensor
from tests.families import tiny, vllm_loading
from tests.families.cases import MAIN_FAMILIES, cases_for
from tests.families.facts import shortest_endings
from tests.families.runner import run_each
from tests.families.vllm_loading import VllmSource

_REGISTRY = "registry"
#: What published configs have and vLLM counts on, but transformers' defaults lack.
_SETTINGS = {
    "deepseek_v3": {"topk_method": "noaux_tc"},
    "glm4_moe": {"head_dim": 64},
    "falcon": {"ffn_hidden_size": 4 * tiny.WIDTH},
    "qwen3_vl_moe": {"text_config": {"norm_topk_prob": True}},
    "nomic_bert": {
        **dict.fromkeys(("mlp_fc1_bias", "mlp_fc2_bias", "qkv_proj_bias"), False),
        **{"activation_function": "swiglu", "layer_norm_epsilon": 1e-12},
        **{"rotary_emb_scale_base": None, "rotary_emb_interleaved": False},
        **{"n_embd": tiny.WIDTH, "n_inner": tiny.WIDTH, "n_layer": 2},
    },
    # Their own activation is a kernel.
    "llava": {"vision_config": {"hidden_act": "gelu"}},
    "clip": {"vision_config": {"hidden_act": "gelu"}, "text_config": {"hidden_act": "gelu"}},
}


def run(folder):
    """The result of each main family, and the facts of each architecture."""
    (memory := folder / "checkpoints").mkdir(parents=True, exist_ok=True)
    # vLLM would start a process to inspect each class.
    registry._run_in_subprocess = lambda function: function()

    def job(name, scratch):
        return _fused_layers() if name == _REGISTRY else examine(name, scratch, memory)

    with tempfile.TemporaryDirectory() as scratch:
        vllm_loading.start(Path(scratch))
        results = run_each(
            job, [*filter(_classes_of, MAIN_FAMILIES), _REGISTRY], folder, warm_up=_warm_up
        )
    facts = results.pop(_REGISTRY)
    for result in results.values():
        facts |= result.get("facts", {})
    return results, facts


def _warm_up(scratch):
    source = VllmSource("MixtralForCausalLM", tiny.tiny_config("mixtral"), scratch / "source")
    for options in ({}, {"scheme": "fp8"}, {"scheme": "nvfp4"}):
        source.outcome_of(**options)


def _fused_layers():
    """Some classes import kernels that only a GPU's installation has. Those stay unknown."""
    found = {}
    for name in registry.ModelRegistry.get_supported_archs():
        with contextlib.suppress(Exception):
            found[name] = _fusion_of(name)
    return found


def _fusion_of(architecture):
    model_class = registry.ModelRegistry.models[architecture].load_model_cls()
    groups = (getattr(model_class, "packed_modules_mapping", None) or {}).values()
    roles = {tuple(dict.fromkeys(name.rpartition(".")[2] for name in names)) for names in groups}
    unusual = [list(group) for group in sorted(roles) if group not in FUSED and len(group) > 1]
    return {"fused": unusual} if unusual else {}


def _classes_of(model_type):
    known = registry.ModelRegistry.get_supported_archs()
    return [name for name in tiny.classes_by_type()[model_type] if name in known]


def examine(model_type, scratch, memory):
    """Every case for the type's first class that vLLM has, and the default for its others."""
    config = tiny.tiny_config(model_type, **_SETTINGS.get(model_type, {}))
    result = {"facts": {}, "failures": {}, "outcomes": {}}
    for position, name in enumerate(_classes_of(model_type)):
        source = VllmSource(name, config, scratch / name, memory)
        _store_as_published(model_type, source.folder / "model.safetensors")
        try:
            has_experts = any("expert" in parameter for parameter in source.original)
        except Exception:  # vLLM does not load all classes even as floats. Those stay unchecked.
            if not position:
                raise
            continue
        facts = _fusion_of(name) | {"is_checked": True}
        with _knowing(name, facts):
            facts |= _float_layers(source)
            facts |= _unnamed_layers(source)
            # It takes no experts of which one projection is ignored, and the summary says so.
            cases = cases_for(source.default_layers(), "o_proj" if has_experts else None)
            cases |= _cases_of_names(source)
        # Only vLLM reads a packed embedding that differs from the layers.
        cases["narrow embeddings"] = {"scheme": "int8", "embeddings": "int4"}
        if has_experts:
            cases |= {f"experts in {s}": {"layer": {"experts": s}} for s in ("int4", "nvfp4")}
        failures = result["failures"][name] = _failing_features(source, name, facts, cases)
        result["facts"][name] = facts | ({"cannot": sorted(failures)} if failures else {})
        with _knowing(name, result["facts"][name]):
            tried = {f"int4 as {name}": {}} if position else cases
            result["outcomes"] |= {c: astuple(source.outcome_of(**tried[c])) for c in tried}
    return result


def _store_as_published(model_type, path):
    """vLLM reads these models as they were released, and transformers now saves them otherwise."""
    tensors = load_file(path)
    if model_type in ("gemma3", "llava"):
        tower = re.compile(r"vision_tower\.(vision_model\.)?")
        tensors = {tower.sub("vision_tower.vision_model.", k): x for k, x in tensors.items()}
    if model_type == "qwen3_vl_moe":
        stacks = {k: x for k, x in tensors.items() if ".experts." in k}
        tensors |= {k: x.transpose(1, 2).contiguous() for k, x in stacks.items()}
    save_file(tensors, path, {"format": "pt"})


def _knowing(architecture, facts):
    return mock.patch.dict(_families.table("vllm"), {architecture: facts})


def _float_layers(source):
    """The layers whose weights go into parameters that no config makes vLLM compress.

    Each matrix is known by its first row, since vLLM renames and fuses as it likes.
    """
    layers = list(source.compress(scheme="int8", activations=True).schemes)
    compressed = dict(vllm_loading.build(source.output, load_weights=False).named_parameters())
    rows = {
        _key(row)
        for name, weight in source.original.items()
        if weight.ndim == 2 and name in compressed and f"{name}_scale" not in compressed
        for row in weight
    }
    stored = load_file(source.folder / "model.safetensors")
    floats = [
        m for m in layers if f"{m}.weight" in stored and _key(stored[f"{m}.weight"][0]) in rows
    ]
    floats = set(map(_families.numberless, floats))
    others = set(map(_families.numberless, layers)) - floats
    return {"floats": shortest_endings(floats, others)} if floats else {}


def _fused_sets(source):
    """The layers of each fused or single matrix, for the first block of a kind, but no experts."""
    architecture = Architecture(json.loads((source.folder / "config.json").read_bytes()))
    sets, firsts = {}, {}
    for module in (module for module in source.default_layers() if ".experts." not in module):
        name = architecture.fused_name(Tensor(f"{module}.weight", "bfloat16", (), None))
        if firsts.setdefault(_families.numberless(name), name) == name:
            sets.setdefault(name, []).append(module)
    return list(sets.values())


def _unnamed_layers(source):
    """The layers that vLLM still compresses if they alone are ignored: it calls them otherwise."""
    unnamed, others = set(), set()
    for modules in _fused_sets(source):
        is_wrong = source.outcome_of(ignore=_exactly(modules)).verdict == "wrong"
        (unnamed if is_wrong else others).update(map(_families.numberless, modules))
    return {"unnamed": shortest_endings(unnamed, others)} if unnamed else {}


def _exactly(modules):
    return [f"re:{re.escape(module)}$" for module in modules]


def _cases_of_names(source):
    """Groups that vLLM must find by the names of fused layers, of a block, or of a minority."""
    sets = _fused_sets(source)
    fused = {module.rpartition(".")[2] for modules in sets if modules[1:] for module in modules}
    single = {modules[0].rpartition(".")[2] for modules in sets} - fused
    patterns = {
        "mixed, one block": _exactly(module for modules in sets for module in modules),
        "mixed, fused layers": sorted(fused),
        "mixed, single layers": sorted(single),
    }
    return {name: {"layer": dict.fromkeys(p, "int8")} for name, p in patterns.items() if p}


def _key(row):
    return row.detach().float().numpy().tobytes()


def _failing_features(source, architecture, facts, cases):
    """Each feature with which the model does not load, as `_in_vllm` names it, and why."""
    failures = {}

    def fails(feature, options):
        with _knowing(architecture, facts | {"cannot": list(failures)}):
            outcome = source.outcome_of(**options)
        if outcome.verdict == "wrong":
            failures[feature] = outcome.detail

    has_experts = "experts in int4" in cases
    fails("layers", {"ignore": "experts"} if has_experts else {})
    fails("embeddings", cases["embeddings"] | ({"ignore": "experts"} if has_experts else {}))
    fails("tiles", cases["fp8 tiles"])
    if has_experts:
        fails("split stacks", cases["experts in int4"])
        fails("float stacks", {"ignore": "layers.1"})
    return failures
