"""Made saved_version_5.safetensors, which every release must open. Never write it again."""

from pathlib import Path

import nbquant as nq


def schemes():
    return {
        "mean": nq.Scheme("int1", "symmetric", axis=0, scale_from="mean_magnitude"),
        "up": nq.NVFP4.replace(scale_rule="rceil"),
        "plain": nq.MXFP4.replace(scale_rule="rceil"),
    }


if __name__ == "__main__":
    nq.save(Path(__file__).with_name("saved_version_5.safetensors"), schemes())
