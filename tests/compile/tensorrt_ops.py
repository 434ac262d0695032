"""Lists the ATen ops that every given Torch-TensorRT wheel converts. It reads their source, so it needs no GPU.

pip download --no-deps torch-tensorrt==2.13.0 -d wheels
pip download --no-deps torch-tensorrt==2.11.0 -d wheels
python tests/compile/tensorrt_ops.py wheels/*.whl > tests/compile/tensorrt_ops.txt
"""

import ast
import sys
import zipfile
from pathlib import Path


def converted(wheel: Path) -> dict[str, bool]:
    """Each op, and whether a validator may turn a node of it down."""
    source = zipfile.ZipFile(wheel).read("torch_tensorrt/dynamo/conversion/aten_ops_converters.py")
    ops: dict[str, bool] = {}
    for call in ast.walk(ast.parse(source)):
        if isinstance(call, ast.Call) and ast.unparse(call.func) == "dynamo_tensorrt_converter":
            name = ast.unparse(call.args[0]).removeprefix("torch.ops.")
            if name.startswith("aten."):
                name += ".default" * (name.count(".") == 1)
                ops[name] = ops.get(name, False) or any(k.arg == "capability_validator" for k in call.keywords)
    return ops


if __name__ == "__main__":
    wheels = sorted(map(Path, sys.argv[1:]))
    tables = [converted(wheel) for wheel in wheels]
    print(f"# The ATen ops that Torch-TensorRT {' and '.join(wheel.name.split('-')[1] for wheel in wheels)} convert.")
    print("# `validated` marks a converter that takes only some nodes. tensorrt_ops.py says how to write this anew.")
    for op in sorted(set.intersection(*map(set, tables))):
        print(op + " validated" * any(table[op] for table in tables))
