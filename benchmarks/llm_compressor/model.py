"""llm-compressor's GPTQ of a whole model, for `benchmarks.calibration`, with its default settings.

Its arguments are the source, the output, a text, the number of samples, and a scheme such as
`int4-g64-asym`. The samples are the same tokens that nbquant takes.
"""

import sys
from pathlib import Path

import torch
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

_LENGTH = 512


def main(source: str, out: str, text: str, samples: str, name: str) -> None:
    bits, group, *is_asymmetric = name.removeprefix("int").split("-")
    weights = QuantizationArgs(
        num_bits=int(bits), symmetric=not is_asymmetric, group_size=int(group[1:]), strategy="group"
    )
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokens = tokenizer(Path(text).read_text(encoding="utf-8")).input_ids
    rows = [tokens[i * _LENGTH :][:_LENGTH] for i in range(int(samples))]
    # Without bfloat16 in hardware, float32 is several times as fast. The files are bfloat16 again.
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=Dataset.from_dict(
            {"input_ids": rows, "attention_mask": [[1] * _LENGTH] * len(rows)}
        ),
        recipe=GPTQModifier(config_groups={"group_0": scheme}, ignore=["lm_head"]),
        num_calibration_samples=len(rows),
        max_seq_length=_LENGTH,
    )
    model.to(torch.bfloat16).save_pretrained(out, save_compressed=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
