from typing import Any

from ..errors import SpecError
from ..model import ModelSpec


def spec_from_config(config: dict[str, Any], origin: str) -> ModelSpec:
    raise SpecError(f"{origin}: unknown model_type {config.get('model_type')!r}")
