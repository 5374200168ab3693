"""vLLM's CPU platform, with the GPUs' compiler passes and their choice of attention backend."""

from vllm.platforms import CpuArchEnum
from vllm.platforms.cpu import CpuPlatform


class Platform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # This selects the model runner that needs no Triton.

    @classmethod
    def import_kernels(cls):
        from vllm_rig import kernels

        kernels.install()

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        return selected_backend.get_path() if selected_backend else "vllm_rig.attention.Backend"

    @classmethod
    def check_and_update_config(cls, vllm_config):
        compilation = vllm_config.compilation_config
        kept = {name: getattr(compilation, name) for name in ("mode", "backend", "ir_enable_torch_wrap")}
        super().check_and_update_config(vllm_config)
        for name, value in kept.items():
            setattr(compilation, name, value)
