"""Loads what `norm-import` is given, a `.pt2` file or a Hugging Face model, as an exported program."""

import inspect
import io
import logging
import operator
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from norm_mlir.dialect.errors import NormError
from norm_mlir.torch._import.importer import export, failing_as

_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_IMAGE_SIZE = 224
"""The side of an example image, if the config gives none."""
_SAMPLES = 16_000
"""One second of audio, at the rate that speech models use."""


@dataclass(frozen=True)
class Example:
    """The inputs to trace a model on."""

    batch: int
    sequence: int
    dtype: str | None = None
    """The type of the model's weights, or None for the config's own."""
    dynamic: bool = False


@contextmanager
def quietly() -> Iterator[None]:
    """Hides output and logs: a model may print into the IR, and PyTorch dumps graphs before it raises."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)


def load_program(path: Path) -> torch.export.ExportedProgram:
    try:
        file = path.open("rb")
    except OSError as error:
        raise NormError(f"cannot read {path}: {error.strerror}") from None
    missing: list[str] = []
    try:
        with file:
            _check_sums(file)
            try:
                return torch.export.load(file)
            except Exception:
                missing = _unregistered_ops(file)
                raise
    except Exception as error:  # Its message only points to a logged traceback.
        if missing:
            raise NormError(
                f"{path} uses {', '.join(missing)}, of a library that is not imported; import it in Python, "
                "and give torch.export.load's result to norm_mlir.torch.import_model"
            ) from error
        reason = f"is not a file from torch.export.save that PyTorch {torch.__version__} can read"
        raise NormError(f"{path} is damaged, or {reason}") from error


def _unregistered_ops(file: BinaryIO) -> list[str]:
    """Returns the ops that a saved program calls and that this process does not have."""
    with zipfile.ZipFile(file) as archive:
        graphs = [name for name in archive.namelist() if re.search(r"models/[^/]*\.json$", name)]
        text = b"".join(map(archive.read, graphs)).decode()
    missing = []
    for name in sorted(set(re.findall(r'"torch\.ops\.(\w+\.\w+\.\w+)"', text))):
        try:
            operator.attrgetter(name)(torch.ops)
        except AttributeError:
            missing.append(f"torch.ops.{name}")
    return missing


def _check_sums(file: BinaryIO) -> None:
    """Checks the CRCs of a `.pt2` archive, which PyTorch does not. It skips the large, unused weights."""
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if member.CRC and "/data/weights/" not in member.filename:  # Sums can be turned off.
                with archive.open(member) as contents:
                    while contents.read(1 << 20):
                        pass
    file.seek(0)


def export_pretrained(name: str, example: Example, trust_remote_code: bool) -> torch.export.ExportedProgram:
    """Exports the Hugging Face model or folder `name` from its config alone, without its weights."""
    try:
        import transformers
    except ImportError:
        raise NormError(
            f"'{name}' is no file, and a Hugging Face model needs transformers; install norm-mlir[torch]"
        ) from None
    where = "" if Path(name).exists() else ", which is no file or folder, from the Hugging Face hub"
    with failing_as(f"cannot read the config of '{name}'{where}"):
        settings = transformers.PretrainedConfig.get_config_dict(name)[0]
        if not settings:
            raise NormError("there is no config.json")
        is_builtin = settings.get("model_type") in transformers.CONFIG_MAPPING
        if "auto_map" in settings and not is_builtin and not trust_remote_code:
            raise NormError("the model brings its own code; give --trust-remote-code to run it")
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    model, inputs = _instantiate(config, example, trust_remote_code)
    auto = torch.export.Dim.AUTO
    dynamic = {key: {0: auto, 1: auto} if key.endswith("input_ids") else {0: auto} for key in inputs}
    return export(model, (inputs,), None, (dynamic,) if example.dynamic else None)


def _instantiate(config: Any, example: Example, trust_remote_code: bool) -> tuple[Any, dict[str, Any]]:
    """Builds the model with fake weights that take no memory, and returns it with its example inputs."""
    dtype = _DTYPES[example.dtype] if example.dtype else config.dtype or torch.float32
    with failing_as(f"cannot build a '{config.model_type}' model"):
        with torch.device("meta"):
            model = _build(config, dtype, trust_remote_code)
        _fake_on_cpu(model)
        # A cache is no tensor, and the default experts loop over a list that depends on the data.
        for part in model.modules():
            if hasattr(getattr(part, "config", None), "use_cache"):
                part.config.use_cache = False
        if model._can_set_experts_implementation():
            model.set_experts_implementation("batched_mm")
        return _TensorsOnly(model).eval().requires_grad_(False), _inputs(model, example, dtype)


def _build(config: Any, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    import transformers

    remote = [name for name in getattr(config, "auto_map", {}) if name.startswith("AutoModel")]
    if trust_remote_code and remote:
        return getattr(transformers, remote[0]).from_config(config, dtype=dtype, trust_remote_code=True)
    for name in config.architectures or ():
        named: Any = getattr(transformers, name, None)
        if transformers.PreTrainedModel in getattr(named, "__mro__", ()):
            return named._from_config(config, dtype=dtype)
    automatic: Any = transformers.AutoModel
    return automatic.from_config(config, dtype=dtype, trust_remote_code=False)


def _fake_on_cpu(model: torch.nn.Module) -> None:
    """Swaps `meta` tensors for fake CPU ones, which mix with those that the model's code makes."""
    fakes: dict[torch.Tensor, torch.Tensor] = {}
    with FakeTensorMode(allow_non_fake_inputs=True):
        for part in model.modules():
            tables: list[dict[str, Any]] = [part._parameters, part._buffers, vars(part)]
            for table, name, tensor in [(each, *entry) for each in tables for entry in each.items()]:
                if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                    fake = torch.empty(tensor.shape, dtype=tensor.dtype)
                    if isinstance(tensor, torch.nn.Parameter):
                        fake = torch.nn.Parameter(fake, requires_grad=False)
                    table[name] = fakes.setdefault(tensor, fake)


class _TensorsOnly(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def _get_name(self) -> str:
        return type(self.model).__name__

    def forward(self, inputs: dict[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
        outputs = self.model(**inputs)
        if isinstance(outputs, torch.Tensor):
            return (outputs,)
        values = outputs.values() if isinstance(outputs, dict) else outputs
        return tuple(value for value in values if isinstance(value, torch.Tensor))


def _inputs(model: Any, example: Example, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    config, parameters = model.config, inspect.signature(model.forward).parameters
    main = model.main_input_name
    names = [main] if isinstance(main, str) else list(main)
    if config.is_encoder_decoder and "decoder_input_ids" in parameters:
        names.append("decoder_input_ids")
    if hasattr(model, "get_text_features") and hasattr(model, "get_image_features"):  # As CLIP has.
        names += ["input_ids", "pixel_values"]
    inputs = {}
    for name in names:
        shape = (example.batch, *_sample_shape(name, config, example.sequence))
        inputs[name] = torch.zeros(shape, dtype=torch.long if name.endswith("input_ids") else dtype)
    return inputs


def _sample_shape(name: str, config: Any, sequence: int) -> tuple[int, ...]:
    if name.endswith("input_ids"):
        longest = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
        return (min(sequence, longest) if longest > 0 else sequence,)
    if name == "pixel_values":
        vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
        size = getattr(vision, "image_size", None) or _IMAGE_SIZE
        sides = size if isinstance(size, list | tuple) else (size, size)
        return (getattr(vision, "num_channels", 3), *sides)
    if name == "input_values":
        return (_SAMPLES,)
    if name == "input_features" and hasattr(config, "num_mel_bins"):
        return (config.num_mel_bins, 2 * config.max_source_positions)
    raise NormError(f"the shape of its '{name}' is unknown; save it with torch.export and give the .pt2 file")
