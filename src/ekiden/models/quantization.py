"""Which weight format `--quantization` gives each layer."""

from dataclasses import replace

from ekiden.backends.weights import Linear
from ekiden.errors import EkidenError
from ekiden.models.model import Model


def with_formats(model: Model, quantization: str | None) -> list[Linear]:
    if quantization and model.is_quantized:
        raise EkidenError("This checkpoint is quantized already: drop --quantization.")
    last_layer = max(linear.layer or 0 for linear in model.linears)

    def format_for(linear: Linear) -> str | None:
        # Errors in these cost the most accuracy, and they are a small share of the weights.
        is_sensitive = linear.layer in (None, last_layer) or linear.name.endswith("router")
        return "int8_blocks" if quantization == "int4" and is_sensitive else quantization

    return [replace(linear, format=format_for(linear)) for linear in model.linears]
