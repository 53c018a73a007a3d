"""`vllm serve`, with its own front end and scheduler, over the parrot.

The package on PyPI has kernels for CUDA only, so no real model can run from it on a CPU.
"""

import parrot
import torch
from transformers import AutoTokenizer
from vllm.entrypoints.cli.main import main
from vllm.platforms.cpu import CpuArchEnum, CpuPlatform
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

# On x86 it insists on a build of Triton that nothing here would use.
CpuPlatform.get_cpu_architecture = lambda *_: CpuArchEnum.OTHER


class Worker(WorkerBase):
    def _nothing(self, *arguments, **options):
        pass

    init_device = initialize_from_config = reset_encoder_cache = sleep = wake_up = _nothing
    get_kv_connector_handshake_metadata = _nothing

    def load_model(self):
        self.tokenizer = AutoTokenizer.from_pretrained(self.model_config.model)
        self.requests = {}

    def get_supported_tasks(self):
        return ("generate",)

    def get_supported_kv_cache_layouts(self):
        return ["LBHNC"]

    def get_kv_cache_layer_configs(self):
        spec = AttentionSpec(block_size=16, num_kv_heads=1, head_size=64, dtype=torch.float32)
        return {"layer": FullAttentionManager.layer_config(spec)}

    def determine_available_memory(self):
        return 8 << 20

    def compile_or_warm_up_model(self):
        return CompilationTimes(0, 0)

    def execute_model(self, step):
        for finished in step.finished_req_ids:
            self.requests.pop(finished, None)
        cached = step.scheduled_cached_reqs
        read = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        for new in step.scheduled_new_reqs:
            prompt, read[new.req_id] = new.prompt_token_ids, new.num_computed_tokens
            self.requests[new.req_id] = (len(prompt), parrot.tokens_after(prompt, self.tokenizer))
        written = []
        for name, count in step.num_scheduled_tokens.items():
            length, tokens = self.requests[name]
            written.append([next(tokens)] if read[name] + count >= length else [])
        parrot.take_a_step()
        return ModelRunnerOutput(list(step.num_scheduled_tokens), written)


if __name__ == "__main__":
    main()
