"""The model that a demo or a benchmark serves."""

import os
from pathlib import Path


def small_model(folder: str | Path, kind: str = "qwen3_5") -> Path:
    """Build a small model in `folder`, and keep this process and its servers on the CPU.

    The model is judged in fp32, which the GPU kernels do not support at its sizes.
    """
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

    import torch
    import transformers

    from sglang_gdn_cache.cpu.model import build_model

    # The reference model's threads would spin on the cores that the server needs.
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return build_model(Path(folder) / "model", kind)
