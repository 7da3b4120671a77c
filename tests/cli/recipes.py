"""Launch lines from SGLang's cookbook, less their model, parsers, address and memory fraction.

`PAGES` restates what the command panels of its Qwen3-Next and Qwen3.5 pages give
(docs.sglang.io/cookbook), one case for each card or choice that changes a flag. `shipped` reads
the lines that `sglang serve` carries for later models of Qwen3.5's architecture, and of Qwen4's.

Four of `PAGES` have `--disable-radix-cache`, and are accepted only without it: Qwen3-Next on
Ascend, and Qwen3.5 as NVFP4 on B200 (two lines) and as MXFP4 on MI355X.
"""

import json
from pathlib import Path
from typing import NamedTuple

import sglang


class Recipe(NamedTuple):
    name: str
    kind: str
    """The small model of the same class."""
    flags: str


_STEPS = "--speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4"
_BUFFER = "--mamba-radix-cache-strategy extra_buffer"
_EAGLE, _NEXTN = (f"--speculative-algorithm {name} {_STEPS}" for name in ("EAGLE", "NEXTN"))
_MTP = f"{_NEXTN} {_BUFFER}"
_XEON = "--device cpu --disable-overlap-schedule"
_FUSED = "--flashinfer-allreduce-fusion-backend auto"
_WORKERS = "--tokenizer-worker-num 6"
_H200_FP8 = f"--tp 8 --expert-parallel-size 8 {_FUSED} --attention-backend flashinfer"
_H200_FP8 += " --mamba-ssm-dtype bfloat16"
_AITER = "--attention-backend aiter --page-size 16"
_MXFP4 = f"--tp 2 {_AITER} --kv-cache-dtype fp8_e4m3"
_NVFP4 = "--attention-backend trtllm_mha --moe-runner-backend flashinfer_trtllm"
_NVFP4 += " --fp4-gemm-backend flashinfer_cutlass"
_B200_NVFP4 = (
    f"{_NVFP4} --quantization modelopt_fp4 --kv-cache-dtype fp8_e4m3 --chunked-prefill-size 32768 "
    "--max-prefill-tokens 32768 --max-running-requests 128 --stream-interval 30 "
    "--disable-radix-cache"
)

_QWEN3_NEXT = {
    "H100": "--tp 4",
    "H200 or B200": "--tp 2",
    "H200 or B200, speculation": f"--tp 2 {_EAGLE}",
    "H200 or B200, extra buffer": f"--tp 2 {_BUFFER} --page-size 64",
    "H200 or B200, both": f"--tp 2 {_EAGLE} {_BUFFER} --page-size 64",
    "B300": "--tp 2 --attention-backend flashinfer --enforce-disable-flashinfer-allreduce-fusion",
    "AMD": "--tp 2 --attention-backend triton",
    "Xeon": f"--tp 3 {_XEON}",
    "Ascend": "--tp 2 --device npu --attention-backend ascend --quantization modelslim "
    f"--page-size 128 --chunked-prefill-size -1 --mamba-ssm-dtype bfloat16 {_NEXTN} "
    "--disable-radix-cache",
}
_QWEN3_5_DENSE = {
    "one H100": _FUSED,
    "two H100, MTP": f"--tp 2 {_MTP} {_FUSED}",
    "one B300": f"{_FUSED} --attention-backend flashinfer {_WORKERS} --max-running-requests 4064",
    "Xeon": f"--tp 3 {_XEON}",
}
_QWEN3_5_MOE = {
    "H100, two nodes": f"--tp 16 --nnodes 2 --dist-init-addr 127.0.0.1:20000 {_FUSED}",
    "H100, FP8": f"--tp 8 --enable-symm-mem {_FUSED}",
    "H200": f"--tp 8 {_FUSED} {_WORKERS}",
    "H200, extra buffer": f"--tp 8 {_BUFFER} {_FUSED} {_WORKERS}",
    "H200, MTP": f"--tp 8 {_MTP} {_FUSED}",
    "H200, FP8": f"{_H200_FP8} {_WORKERS}",
    "H200, FP8, MTP": f"{_H200_FP8} {_MTP} --max-running-requests 128 "
    f"--chunked-prefill-size 16384 {_WORKERS}",
    "B200": f"--tp 8 {_FUSED} --attention-backend trtllm_mha {_WORKERS}",
    "B200, MTP": f"--tp 8 {_MTP} {_FUSED} --attention-backend trtllm_mha",
    "B200, NVFP4": f"--tp 4 {_B200_NVFP4} {_WORKERS}",
    "B200, NVFP4, MTP": f"--tp 2 --expert-parallel-size 2 {_B200_NVFP4} {_MTP} "
    "--linear-attn-backend triton --linear-attn-decode-backend flashinfer "
    "--linear-attn-prefill-backend flashinfer",
    "B300": f"--tp 8 {_FUSED} --attention-backend flashinfer {_WORKERS}",
    "B300, NVFP4": f"--tp 4 {_NVFP4} {_WORKERS}",
    "AMD": f"--tp 4 {_AITER} --enable-aiter-allreduce-fusion",
    "AMD, MTP": f"--tp 4 {_AITER} --enable-aiter-allreduce-fusion {_NEXTN}",
    "MI355X, MXFP4": f"{_MXFP4} --disable-radix-cache",
    "MI355X, MXFP4, host tier": f"{_MXFP4} --enable-hierarchical-cache --hicache-ratio 1.5 "
    "--hicache-write-policy write_through --hicache-io-backend direct "
    "--hicache-mem-layout page_first_direct",
}

PAGES = [
    Recipe(f"{family}, {name}", kind, flags)
    for family, kind, lines in (
        ("Qwen3-Next", "qwen3_next", _QWEN3_NEXT),
        ("Qwen3.5 dense", "qwen3_5_vl", _QWEN3_5_DENSE),
        ("Qwen3.5 MoE", "qwen3_5_moe_vl", _QWEN3_5_MOE),
    )
    for name, flags in lines.items()
]

_SHIPPED = {
    "Qwen3.8-27B": "qwen3_5_vl",
    "DaisyRose-27B": "qwen3_5_vl",
    "Qwen3.8-2.4T": "qwen3_5_moe",
    "Qwen3.8-Flash-Next": "qwen4_exp",
    "Qwen4-35B": "qwen4_exp",
}


def shipped() -> list[Recipe]:
    folder = Path(sglang.__file__).parent / "cli" / "_commands"
    return [
        Recipe(
            f"{path.stem}, {line['hw']}, {line['mode']}",
            kind,
            line["command"].replace("\\\n", " ").partition("sglang serve")[2],
        )
        for family, kind in _SHIPPED.items()
        for path in sorted(folder.glob(f"*--{family}*.json"))
        for line in json.loads(path.read_text())
    ]
