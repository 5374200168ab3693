"""A platform on which vLLM's wheel, which has no kernels for the CPU, runs there in plain PyTorch."""


def platform():
    return "vllm_rig.cpu.Platform"
