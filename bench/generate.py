"""Times text generation with transformers' tensor parallelism on the CPU, on muster and on Gloo.

python bench/generate.py [--ranks 3] [--runs 3]

It downloads SmolLM2-135M. The model's heads divide by 3, so with other numbers of ranks only its
feed-forward layers are split.
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import time

import torch
import torch.distributed as dist

transformers = importlib.import_module("transformers")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "A process group is a set of processes that"
WARM_UP, TOKENS = 8, 64


def be_rank() -> None:
    config = transformers.AutoConfig.from_pretrained(MODEL)
    if config.num_key_value_heads % int(os.environ["WORLD_SIZE"]):
        plan = config.base_model_tp_plan
        config.base_model_tp_plan = {name: plan[name] for name in plan if ".mlp." in name}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, config=config, dtype=torch.float32, tp_plan="auto"
    )
    prompt = transformers.AutoTokenizer.from_pretrained(MODEL)(PROMPT, return_tensors="pt")
    for count in (WARM_UP, TOKENS):
        start = time.perf_counter()
        tokens = model.generate(
            **prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False
        )
        seconds = time.perf_counter() - start
    if dist.get_rank() == 0:
        print(json.dumps({"speed": TOKENS / seconds, "tokens": tokens[0].tolist()}))
    dist.destroy_process_group()


def compare() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    launch += ["--local-addr=127.0.0.1", f"--nproc-per-node={options.ranks}"]
    settings = {"muster": {"MUSTER_TORCH_REPLACE": "gloo"}, "Gloo": {}}
    speeds: dict[str, list[float]] = {name: [] for name in settings}
    texts = set()
    for _ in range(options.runs):
        for name, variables in settings.items():
            environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | variables
            result = json.loads(subprocess.check_output([*launch, __file__], env=environment))
            speeds[name].append(result["speed"])
            texts.add(tuple(result["tokens"]))
    if len(texts) > 1:
        sys.exit("the runs generated different tokens")
    for name, runs in speeds.items():
        median = statistics.median(runs)
        print(f"{name:7} {median:5.1f} tokens a second  ({min(runs):.1f} to {max(runs):.1f})")


if __name__ == "__main__":
    be_rank() if "RANK" in os.environ else compare()
