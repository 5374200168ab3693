"""Checks and times a step of a Hugging Face model under eager PyTorch, Inductor and our backend."""

import time
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModel, StaticCache

from norm_mlir._measure.model_cases import FIELDS, MODELS, ModelCase
from norm_mlir._measure.report import COPY, NARROWER_TAKES, OURS, Measurement
from norm_mlir._measure.timed.ceiling import copy_of
from norm_mlir._measure.timed.failures import FailureLog
from norm_mlir._measure.timed.run import Bench
from norm_mlir._measure.timed.timing import Call, Timer
from norm_mlir.dialect.errors import NormError
from norm_mlir.runtime.executable import record_launches
from norm_mlir.torch._backends import with_inductor
from norm_mlir.torch._compile.report import TAKE_OPTION
from norm_mlir.torch._execution.arrays import DTYPES

_SPARE_TOKENS = 64
"""The room in the cache for the steps of one burst, each of which adds a token."""
_VOCABULARY = 1024
_MOST_ERROR, _MOST_FP8_ERROR = 0.05, 0.2
"""The distance from eager PyTorch's result that counts as right, relative to that result."""

COMPILERS: dict[str, Callable[[Call], Call]] = {
    **{
        name: partial(torch.compile, backend=with_inductor, options={TAKE_OPTION: take}, dynamic=False)
        for name, take in {OURS: "all", **NARROWER_TAKES}.items()
    },
    "eager": lambda step: step,
    "inductor": partial(torch.compile, dynamic=False),
    "inductor_tuned": partial(torch.compile, options={"coordinate_descent_tuning": True}, dynamic=False),
}


def config_of(name: str) -> Any:
    """Returns the configuration of one of `MODELS`, or of a model in a folder or on the hub."""
    if name.lower() in MODELS:
        family, layers, vocabulary, sizes = MODELS[name.lower()]
        fields: dict[str, Any] = dict(zip(FIELDS, sizes))
        return AutoConfig.for_model(family, num_hidden_layers=layers, vocab_size=vocabulary, **fields)
    try:
        return AutoConfig.from_pretrained(name).get_text_config()
    except (OSError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise NormError(f"'{name}' is none of {', '.join(MODELS)}, and transformers says: {cause}") from None


class Fp8Linear(nn.Module):
    """A linear layer in fp8, with a scale for each row of its weight and of its input."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        codes, scale = self._quantised(linear.weight.detach())
        self.codes, self.scale = nn.Buffer(codes), nn.Buffer(scale.t())
        self.bias = linear.bias

    @staticmethod
    def _quantised(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        is_fnuz = rows.is_cuda and "gfx942" in getattr(torch.cuda.get_device_properties(), "gcnArchName", "")
        dtype = torch.float8_e4m3fnuz if is_fnuz else torch.float8_e4m3fn
        largest, wide = torch.finfo(dtype).max, rows.float()
        scale = wide.abs().amax(-1, keepdim=True).clamp(min=1e-12) / largest
        return (wide / scale).clamp(-largest, largest).to(dtype), scale

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        codes, scale = self._quantised(x)
        rows = codes.flatten(0, -2), self.codes.t(), scale.flatten(0, -2), self.scale
        return torch._scaled_mm(*rows, bias=self.bias, out_dtype=x.dtype).view(*x.shape[:-1], -1)


class _Step:
    """A model with a static cache, which `rewind` takes back to where the step starts."""

    def __init__(self, case: ModelCase, device: torch.device) -> None:
        config = config_of(case.model)
        config.num_hidden_layers, config.vocab_size, config.pad_token_id = case.layers, _VOCABULARY, None
        if types := getattr(config, "layer_types", None):
            config.layer_types = (types * case.layers)[: case.layers]
        torch.manual_seed(0)
        with device:
            self._model = AutoModel.from_config(config, dtype=DTYPES[case.element]).eval()  # type: ignore[no-untyped-call]
            self._tokens = torch.randint(_VOCABULARY, (case.batch, case.context if case.is_prefill else 1))
        for parent in list(self._model.modules()) if case.has_fp8_weights else ():
            for name, child in parent.named_children():
                if isinstance(child, nn.Linear):
                    setattr(parent, name, Fp8Linear(child))
        self._cache: Any = None if case.is_prefill else StaticCache(config, max_cache_len=case.context)
        self._layers: list[Any] = self._cache.layers if self._cache else []
        if any(type(layer).__name__ != "StaticLayer" for layer in self._layers):
            raise NormError(f"{case.model} has sliding or recurrent layers, whose caches cannot be rewound")
        self._start = case.context - _SPARE_TOKENS
        self()
        caches = [getattr(layer, name).normal_() for layer in self._layers for name in ("keys", "values")]
        weights = [each for name, each in self._model.state_dict().items() if "embed" not in name]
        self.bytes_moved = sum(each.nbytes for each in (*weights, *caches))

    def __call__(self) -> torch.Tensor:
        output = self._model(self._tokens, past_key_values=self._cache, use_cache=bool(self._layers))
        return output.last_hidden_state  # type: ignore[no-any-return]

    def rewind(self) -> None:
        for layer in self._layers:
            layer.cumulative_length.fill_(self._start)

    def rewound(self, call: Call) -> Any:
        self.rewind()
        return call()


@torch.no_grad()
def measure_model(
    bench: Bench, case: ModelCase, peers: Collection[str], say: Callable[[str], None]
) -> list[Measurement]:
    """Measures a step with each compiler, as `Bench.measure` does a kernel. `say` gets what has no column."""
    watch, log = bench.watch, FailureLog(bench.watch)
    if not case.is_prefill and case.context <= _SPARE_TOKENS:
        raise NormError(f"a decode step needs a context of more than {_SPARE_TOKENS}, not {case.context}")
    torch.compiler.reset()
    with bench.step(f"building {case.title}"):
        step = _Step(case, watch.device)
        expected = step.rewound(step).float()
    case = replace(case, bytes_moved=step.bytes_moved)
    timers: dict[str, Timer] = {}
    calls: dict[str, Call] = {}
    errors: dict[str, float] = {}
    for name in (name for name in COMPILERS if name in (OURS, *peers) and not log.culprit):
        with bench.step(f"compiling and checking {name} for {case.title}"), log.attributed_to(name):
            start, compiled = time.perf_counter(), COMPILERS[name](step.__call__)
            step.rewound(compiled)
            facts = f"its first call took {time.perf_counter() - start:.0f} s"
            if watch.is_gpu:
                torch.cuda.reset_peak_memory_stats()
                held = torch.cuda.memory_allocated()
            with record_launches() as launches:
                errors[name] = float((step.rewound(compiled) - expected).norm() / expected.norm())
            if watch.is_gpu:
                peak = torch.cuda.max_memory_allocated() - held
                facts += f", and a step takes {peak / 2**20:.1f} MiB at its peak"
                facts += f", in {len(launches)} launches of ours" * (name == OURS)
            say(f"{case.title}, {name}: {facts}")
            if not errors[name] <= (_MOST_FP8_ERROR if case.has_fp8_weights else _MOST_ERROR):
                raise NormError(f"its result is {errors[name]:.0%} from eager PyTorch's")
            step.rewind()
            timers[name] = partial(step.rewound, watch.device_timer([compiled], case.bytes_moved))
            calls[name] = partial(step.rewound, compiled)
    if not watch.is_gpu:
        calls[COPY] = copy_of(case.bytes_moved)
        timers[COPY] = watch.device_timer([calls[COPY]], case.bytes_moved)
    return bench.time(case, log, timers, calls, errors)
