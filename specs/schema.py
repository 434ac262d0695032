"""The JSON Schema of specs, with every block kind that is registered or installed."""

import operator
from functools import reduce
from typing import Annotated, Any

from pydantic import Field, create_model

from .block import known_kinds, spec_class
from .model import ModelSpec


def json_schema() -> dict[str, Any]:
    block: Any = Annotated[reduce(operator.or_, map(spec_class, known_kinds())), Field(discriminator="kind")]
    blocks: Any = dict[str, block]
    field: Any = blocks, Field(description=ModelSpec.model_fields["blocks"].description)
    model = create_model("ModelSpec", __base__=ModelSpec, blocks=field)
    schema = model.model_json_schema()
    for definition in schema["$defs"].values():
        if "kind" in definition["properties"]:  # a class has its kind as a default, but a spec must name it
            definition["required"] = ["kind", *definition.get("required", ())]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
