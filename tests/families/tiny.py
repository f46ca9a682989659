"""Shrinks any architecture of transformers to a model that builds and loads in a moment."""

import contextlib
import copy
import inspect
import re
import zlib
from functools import cache

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.initialization import no_init_weights
from transformers.models.auto import modeling_auto

from tests.families.special import NEVER_TIED, PARTS, SETTINGS

WIDTH, HEADS, VOCABULARY, EXPERTS = 128, 2, 128, 4
_MOST_VALUES = 16_000_000

#: The tasks whose class stands for a family, best first.
_MAIN_TASKS = (
    *("FOR_IMAGE_TEXT_TO_TEXT", "FOR_SPEECH_SEQ_2_SEQ", "FOR_SEQ_TO_SEQ_CAUSAL_LM"),
    *("FOR_MULTIMODAL_LM", "FOR_MASKED_LM", "FOR_CAUSAL_LM"),
)

_DEPTH = re.compile(r"(^|_)(n|num)_\w*(layers?|blocks)$|(^|_)(layers|depth|depths|layer_num)$")
_SIZES = {
    r"vocab_size|vocab_size_per_layer_input|codebook_size|^num_(bins|embeddings)$": VOCABULARY,
    r"(^|_)(n|num|moe_num)_(local_|routed_|zero_)?experts$|^zero_expert_num$": EXPERTS,
    r"experts_per_tok|top_?k(_experts)?$|^moe_k$|num_selected_experts": 2,
    r"^(n_groups?|topk_group|mamba_n_groups|num_expert_groups?|(mamba_)?expand)$": 1,
    r"^(mamba_d_state|state_size|ssm_state_size|(mamba_)?chunk_size)$": 16,
    r"heads$|^n_head$|^num_attention_groups$|n_head_kv": HEADS,
    r"^(qk_rope|qk_nope)_head_dim$|^rotary_dim$": WIDTH // HEADS // 2,
    r"head_dim$|head_size$|^(d_kv|d_head|kv_channels|mamba_d_head)$": WIDTH // HEADS,
    r"max_\w*position|^n_positions$|max_seq_len|^(context_length|n_ctx)$": 128,
    r"(hidden|intermediate|embed|embedding|ffn|mlp|ff|projection|model)_(size|dim|width)|lora_rank"
    r"|^(d_model|d_ff|d_inner|dff|dim|n_embd|n_inner|emb_dim|width|d_embed)$"
    r"|_d_(model|ssm)$": WIDTH,
}
_OTHER_WIDTH = re.compile(r"_dims?$|feed_?forward|_channels?$|_units$|(proj|feature)_size$")


@cache
def classes_by_type():
    """The names of each model type's classes, starting with the one that stands for it."""
    tasks = {
        name.removeprefix("MODEL_").removesuffix("MAPPING_NAMES").rstrip("_"): mapping
        for name, mapping in vars(modeling_auto).items()
        if re.fullmatch(r"MODEL_\w*MAPPING_NAMES", name)
    }
    found = {}
    for task in dict.fromkeys([*_MAIN_TASKS, *filter(None, tasks), ""]):
        for model_type, names in tasks[task].items():
            names = [names] if isinstance(names, str) else names
            found.setdefault(model_type, {}).update(dict.fromkeys(names))
    for model_type, names in found.items():
        first = min(names, key=lambda name: bool(re.search("Backbone|Pre[Tt]raining", name)))
        found[model_type] = [first, *(name for name in names if name != first)]
    return dict(sorted(found.items()))


def skeleton(class_name, config):
    """A model without values."""
    model_class = getattr(transformers, class_name)
    wanted = model_class.config_class or object
    config = next((part for part in _parts(config) if isinstance(part, wanted)), config)
    with torch.device("meta"), no_init_weights():
        return model_class(copy.deepcopy(config))


def tiny_config(model_type, **overrides):
    """The smallest config that builds, and if possible runs. Raises if none does."""
    default = _default_config(model_type)
    errors, built = [], []
    for shrink in (_SHRINKINGS, _SHRINKINGS[:2], (_narrowed,), (_shallow,), ()):
        try:
            settings = default.to_dict()
            for step in shrink:
                settings = _in_every_part(step, settings)
            _update(settings, SETTINGS.get(model_type, {}))
            _update(settings, overrides)
            config = type(default).from_dict(settings)
            model = skeleton(classes_by_type()[model_type][0], config)
            built.append((sum(p.numel() for p in model.parameters()), config))
        except ImportError:
            raise
        except Exception as error:  # Each architecture objects in its own way.
            errors.append(error)
        if built and built[-1][0] < _MOST_VALUES:
            break
    if not built:
        raise errors[0]
    return min(built, key=lambda entry: entry[0])[1]


def is_tied(config):
    return any(getattr(part, "tie_word_embeddings", False) for part in _parts(config))


def always_ties(config):
    """Whether the config's class overrules a file that unties the head."""
    if not getattr(config, "tie_word_embeddings", False):
        return False
    return type(config).from_dict(with_tying(config, False).to_dict()).tie_word_embeddings


def with_tying(config, is_tied):
    config = copy.deepcopy(config)
    for part in _parts(config):
        if hasattr(part, "tie_word_embeddings") and part.model_type not in NEVER_TIED:
            part.tie_word_embeddings = is_tied
    return config


def _parts(config):
    yield config
    for value in vars(config).values():
        if isinstance(value, transformers.PreTrainedConfig):
            yield from _parts(value)


def save_random(class_name, config, folder):
    """Saves a bfloat16 model whose matrices lose nothing as floats of any width.

    A row holds only 0 and plus or minus 1.5 times a power of two, which differs from row to row.
    So a compressed model is compared with its source, whatever a loader does with the names.
    """
    model = skeleton(class_name, config).to(torch.bfloat16)
    if (count := sum(p.numel() for p in model.parameters())) > 4 * _MOST_VALUES:
        raise MemoryError(f"it does not shrink below {count:,} values")
    model.to_empty(device="cpu").tie_weights()
    model.save_pretrained(folder)
    if hasattr(model, "load_speakers"):
        torch.save({}, folder / "spk_dict.pt")
    path = folder / "model.safetensors"
    tensors = {name: _random_like(name, tensor) for name, tensor in load_file(path).items()}
    save_file(tensors, path, {"format": "pt"})


def _random_like(name, tensor):
    if not tensor.is_floating_point():
        return torch.zeros_like(tensor)
    generator = torch.Generator().manual_seed(seed := zlib.crc32(name.encode()))
    values = torch.randint(-1, 2, tensor.shape, generator=generator, dtype=tensor.dtype)
    if tensor.ndim < 2:
        return values / 16 + (not name.endswith("bias"))
    rows = (len(tensor), *[1] * (tensor.ndim - 1))
    exponents = torch.randint(5, 7, rows, generator=generator) + seed % 2
    return values * (1.5 / 2**exponents).to(tensor.dtype)


def call(model, inputs):
    """Every float tensor that the model returns."""
    torch.manual_seed(0)
    with torch.no_grad():
        outputs = model(**inputs)
    values = outputs.values() if hasattr(outputs, "values") else outputs
    return [value for value in values if torch.is_tensor(value) and value.is_floating_point()]


def working_inputs(model):
    """Arguments for which the model returns finite numbers, or None if it takes special ones."""
    config, accepted = model.config, inspect.signature(model.forward).parameters
    vision = getattr(config, "vision_config", None) or config
    side = getattr(vision, "image_size", None) or 64
    image = (getattr(vision, "num_channels", 3), *([side] * 2 if isinstance(side, int) else side))
    bins = getattr(config, "num_mel_bins", None) or 80
    frames = 2 * (getattr(config, "max_source_positions", None) or 32)
    tokens = torch.tensor([[5, 9, 7, 2]])
    text = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    others = [
        {"pixel_values": image},
        {"input_values": (2000,)},
        {"input_features": (bins, frames)},
        {"input_features": (frames, bins)},
    ]
    with contextlib.suppress(TypeError):
        others = [
            {k: torch.rand(1, *shape).to(model.dtype) for k, shape in o.items()} for o in others
        ]
    for inputs in (text, *others, *(text | other for other in others)):
        inputs = {k: v for k, v in inputs.items() if k in accepted or k != "attention_mask"}
        if not inputs.keys() <= accepted.keys():
            continue
        if "decoder_input_ids" in accepted:
            inputs["decoder_input_ids"] = tokens
        with contextlib.suppress(Exception):
            if (outputs := call(model, inputs)) and not outputs[0].isnan().any():
                return inputs
    return None


def _default_config(model_type):
    parts = PARTS.get(model_type, {}).items()
    settings = {
        key: transformers.AutoConfig.for_model(kind, **options).to_dict()
        for key, (kind, options) in parts
    }
    return transformers.AutoConfig.for_model(model_type, **settings)


def _update(settings, changes):
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(settings.get(key), dict):
            _update(settings[key], value)
        else:
            settings[key] = copy.deepcopy(value)


def _in_every_part(step, settings):
    return step(
        {
            key: _in_every_part(step, value) if isinstance(value, dict) else value
            for key, value in settings.items()
        }
    )


def _narrowed(settings):
    def narrow(key, value):
        if isinstance(value, list):
            return [narrow(key, item) for item in value]
        if type(value) is not int:
            return value
        if re.search(r"token_(id|index|ids)$|(pad|padding|blank)_(idx|id|index)$", key):
            return value if value < VOCABULARY else 16 + value % (VOCABULARY - 16)
        size = next((size for name, size in _SIZES.items() if re.search(name, key)), None)
        if size is None or value <= 0:
            return value
        return size if size >= WIDTH // HEADS // 2 or size == HEADS < value else min(size, value)

    return {key: narrow(str(key), value) for key, value in settings.items()}


def _shallow(settings):
    """Keeps one layer of each kind, and at least two."""
    settings = dict(settings)
    depths = {k: v for k, v in settings.items() if type(v) is int and _DEPTH.search(str(k))}
    for key, depth in depths.items():
        lists = [k for k, v in settings.items() if isinstance(v, list) and len(v) == depth > 4]
        first = {}
        for layer, kinds in enumerate(zip(*(settings[k] for k in lists), strict=True)):
            first.setdefault(repr(kinds), layer)
        kept = sorted(first.values()) if 1 < len(first) <= 4 else range(min(depth, 2))
        settings.update({k: [settings[k][layer] for layer in kept] for k in lists})
        settings[key] = len(kept)
        if (overrides := settings.get("per_layer_config")) and key == "num_hidden_layers":
            overrides = {int(layer): override for layer, override in overrides.items()}
            settings["per_layer_config"] = {
                str(new): overrides[old] for new, old in enumerate(kept) if old in overrides
            }
    for key, value in settings.items():
        if re.search("dense_(replace|layers)|moe_layer_start|dense_mlp_idx", str(key)):
            settings[key] = min(value, 1) if type(value) is int else value
        elif key == "depths" and isinstance(value, list):
            settings[key] = [1] * len(value)
    for key in ("out_features", "out_indices", "stage_names"):
        if "num_hidden_layers" in depths:
            settings.pop(key, None)
    return settings


def _trimmed(settings):
    """Cuts whatever else sounds like a large width, which not every architecture bears."""

    def trim(key, value):
        if isinstance(value, list):
            return [trim(key, item) for item in value]
        if type(value) is not int or value < 256:
            return value
        return 224 if key == "image_size" else WIDTH if _OTHER_WIDTH.search(key) else value

    return {key: trim(str(key), value) for key, value in settings.items()}


_SHRINKINGS = (_narrowed, _shallow, _trimmed)
