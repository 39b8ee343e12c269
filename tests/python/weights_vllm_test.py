"""muster's engines in vLLM's own registries, worker methods and Llama, on the CPU.

vLLM's compiled kernels are not needed, as the model is loaded but never run.
"""

import contextlib
import functools
import importlib
import importlib.util
import json
import os
import types
import unittest
from unittest import mock

if not importlib.util.find_spec("vllm"):
    raise unittest.SkipTest("vLLM is not installed")

os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_OFFLINE="1")
os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_HOST_IP="127.0.0.1", VLLM_LOGGING_LEVEL="ERROR")

from weights_ranks import Case, torch  # isort: skip

import muster
import ranks
import transformers
from muster.torch.vllm import MusterEngine, MusterTrainerInitInfo
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.config.weight_transfer import WeightTransferConfig
from vllm.distributed import weight_transfer
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model
from vllm.v1.worker.gpu_worker import Worker

CONFIG = transformers.LlamaConfig(
    architectures=["LlamaForCausalLM"],
    vocab_size=256,
    hidden_size=128,
    intermediate_size=192,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=64,
)


def make_llama(seed):
    torch.manual_seed(seed)
    return transformers.LlamaForCausalLM(CONFIG).bfloat16()


def expected_on(rank, seed):
    """One of two tensor-parallel ranks' parameters, in vLLM's fused layout."""
    whole = make_llama(seed).state_dict()

    def part(name):
        dim = 1 if "o_proj" in name or "down_proj" in name else 0
        return whole[name] if "norm" in name else whole[name].chunk(2, dim)[rank]

    fused = {"q_proj": ("qkv_proj", "q k v"), "gate_proj": ("gate_up_proj", "gate up")}
    expected = {}
    for name in whole:
        kind = name.split(".")[-2]
        if kind in fused:
            pieces = [part(name.replace(kind, f"{one}_proj")) for one in fused[kind][1].split()]
            expected[name.replace(kind, fused[kind][0])] = torch.cat(pieces)
        elif kind not in ("k_proj", "v_proj", "up_proj"):
            expected[name] = part(name)
    return expected


class Client:
    """vLLM's control plane for a trainer, over pipes and in JSON, as its HTTP routes are."""

    def __init__(self, pipes):
        self.pipes = pipes

    def call(self, method, *arguments):
        for pipe in self.pipes:
            pipe.send(json.dumps([method, *arguments]))
        if errors := list(filter(None, [pipe.recv() for pipe in self.pipes])):
            raise RuntimeError(errors[0])

    def __getattr__(self, method):
        return functools.partial(self.call, method)


class OneBufferSource(weight_transfer.WeightSource):
    """Yields whole tensors, all in the same memory."""

    def __init__(self, model):
        self.model = model

    @functools.cached_property
    def metadata(self):
        return weight_transfer.ModuleSource(self.model).metadata

    def iter_full(self):
        buffer = torch.empty(1 << 16, dtype=torch.bfloat16)
        for name, tensor in self.model.state_dict().items():
            yield name, buffer[: tensor.numel()].view_as(tensor).copy_(tensor)


@ranks.on_cpu_only
class Engines(Case):
    """Ranks 0 and 1 train with FSDP2. Ranks 2 and 3 are vLLM's tensor-parallel workers."""

    size = 4

    def setUp(self):
        self.pipes = [ranks.FORK.Pipe() for _ in range(2)]
        CONFIG.save_pretrained(self.folder)
        arguments = EngineArgs(
            model=self.folder,
            skip_tokenizer_init=True,
            load_format="dummy",
            dtype="bfloat16",
            enforce_eager=True,
            tensor_parallel_size=2,
            weight_transfer_config=WeightTransferConfig(backend="muster"),
        )
        # vLLM asks for a Triton that runs on the CPU, which only running the model would need.
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):
            with mock.patch.dict(os.environ, VLLM_CACHE_ROOT=self.folder):
                self.vllm_config = arguments.create_engine_config()

    def make_worker(self, rank):
        """Its constructor needs a GPU, so it gets only what its weight updates use."""
        config = self.vllm_config
        config.parallel_config.rank = rank
        with set_current_vllm_config(config):
            distributed.init_distributed_environment(
                2, rank, f"file://{self.folder}/workers-{self.port}", rank, "gloo"
            )
            distributed.initialize_model_parallel(2)
            model = get_model(vllm_config=config)
        worker = Worker.__new__(Worker)
        worker.vllm_config, worker.rank = config, rank
        worker.model_runner = types.SimpleNamespace(
            get_model=lambda: model, on_target_weights_replaced=lambda: None
        )
        worker._weight_update_active, worker._incomplete_weight_updates = False, set()
        worker._kv_cache_reclaimable = False
        worker._weight_update_kv_cache_loan = contextlib.ExitStack()
        worker.weight_transfer_engine = weight_transfer.WeightTransferEngineFactory.create_engine(
            config.weight_transfer_config, config, self.device, model
        )
        self.assertIsInstance(worker.weight_transfer_engine, MusterEngine)
        return worker

    def serve(self, rank):
        worker, pipe = self.make_worker(rank), self.pipes[rank][1]
        torch.accelerator.synchronize = lambda: None  # vLLM calls it, and there is no accelerator

        def check(seed):
            self.assertFalse(worker.has_incomplete_weight_update())
            self.same(dict(worker.get_model().named_parameters()), expected_on(rank, seed))

        worker.check = check
        while request := json.loads(pipe.recv()):
            try:
                getattr(worker, request[0])(*request[1:])
                pipe.send("")
            except Exception as error:
                pipe.send(repr(error))
        distributed.destroy_model_parallel()

    def start_trainer(self, source):
        info = MusterTrainerInitInfo(
            self.new_address(), "cpu", 2, 2, bucket_bytes=128 << 10, rank=self.rank
        )
        factory = weight_transfer.WeightTransferTrainerFactory
        return factory.trainer_init(info, client=self.client, source=source)

    def check_workers(self, seed):
        if self.rank == 0:
            self.client.check(seed)

    def train(self):
        mesh = init_device_mesh("cpu", (2,))
        model = fully_shard(make_llama(1), mesh=mesh)
        engine = self.start_trainer(weight_transfer.ModuleSource(model))
        for seed in (1, 2):
            model.load_state_dict(fully_shard(make_llama(seed), mesh=mesh).state_dict())
            engine.send_weights()
            self.check_workers(seed)

        refusal = RuntimeError("the server is asleep")
        with mock.patch.object(self.client, "update_weights", side_effect=refusal):
            with self.assertRaisesRegex(muster.Error, "the server is asleep"):
                engine.send_weights()
        if self.rank == 0:
            with self.assertRaisesRegex(RuntimeError, "the server is asleep"):
                self.client.update_weights({})  # which ends vLLM's session

        engine = self.start_trainer(OneBufferSource(make_llama(3)))
        engine.send_weights()
        self.check_workers(3)
        engine.shutdown()

    def test_updates_reach_llama_and_a_new_trainer_follows_a_failed_one(self):
        if self.rank >= 2:
            return self.serve(self.rank - 2)
        self.client = Client([ours for ours, _ in self.pipes])
        with self.own_job("gloo", [0, 1]):
            self.train()
        for pipe in self.client.pipes if self.rank == 0 else ():
            pipe.send("[]")
