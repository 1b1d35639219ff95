"""The exported model as `mlflow.pyfunc` loads and serves it. Nothing in it is pickled.

Logged models store this module's path, so it must not move.
"""

import base64
import json
import os
import re
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import pandas as pd
from mlflow import MlflowException
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
from mlflow.types.schema import AnyType
from PIL import Image

from trident import __version__
from trident.errors import InputError

_OUTPUT_TYPES = {
    "image": "long",
    "rank": "long",
    "attribute": "string",
    "object": "string",
    "score": "double",
    "seen": "boolean",
}
_OPTIONAL_OUTPUT_TYPES = {"probability": "double", "familiar": "boolean"}
_REQUIREMENTS = ("torch", "transformers", "peft", "safetensors", "pillow", "pillow-heif")
_LIBRARY_PACKAGES = {"timm": ("timm",), "open_clip": ("timm", "open_clip_torch")}  # of a backbone
_DATA_URI_PREFIX = re.compile(rb"\A\s*data:[^,]*;base64,", re.IGNORECASE)
_TEXT_IMAGE_HEADER = re.compile(rb"P[123]\s")  # A plain PPM file can be valid base64 too.


def save_pyfunc(model_directory: Path, destination: Path, mlflow_model: Model) -> None:
    """Write the model in `model_directory` to `destination`, in MLflow's format."""
    outputs = [ColSpec(dtype, name) for name, dtype in _OUTPUT_TYPES.items()]
    outputs += [
        ColSpec(dtype, name, required=False) for name, dtype in _OPTIONAL_OUTPUT_TYPES.items()
    ]
    signature = ModelSignature(
        # Unnamed, so that a plain list is accepted. Not "binary", because the server would decode
        # such a column as base64 itself, and so corrupt a data URI.
        Schema([ColSpec(AnyType())]),
        Schema([*outputs]),
        ParamSchema([ParamSpec("top_k", "long", 1), ParamSpec("open_world", "boolean", None)]),
    )
    # Inferring the requirements would load the model. This package is omitted because it is on no
    # index: pip would install whatever a third party had published under its name.
    members = json.loads((model_directory / "model.json").read_text()).get("members", ())
    libraries = {member["backbone"].get("library") for member in members}
    names = [
        *_REQUIREMENTS,
        *sorted({name for library in libraries for name in _LIBRARY_PACKAGES.get(library, ())}),
    ]
    requirements = [f"{name}=={version(name).partition('+')[0]}" for name in names]
    mlflow.pyfunc.save_model(
        str(destination),
        loader_module=__name__,
        data_path=str(model_directory),
        mlflow_model=mlflow_model,
        signature=signature,
        pip_requirements=requirements,
        metadata={"needs": f"trident-czsl {__version__} or later"},
    )


class PyfuncRecognizer:
    def __init__(self, model_directory: str) -> None:
        from trident.inference.recognizer import Recognizer  # Saving must not import torch.

        # A plugin runs only if whoever starts the server names it.
        plugins = [spec for spec in os.environ.get("TRIDENT_FAMILY", "").split(",") if spec]
        self.recognizer = Recognizer(Path(model_directory), family=plugins)

    def predict(self, images: Any, params: dict[str, Any]) -> pd.DataFrame:
        """Return one row per image and rank. `images` is a list or a one-column data frame."""
        table = pd.DataFrame(images)
        try:
            if table.shape[1] != 1:
                raise InputError(f"Pass one column of images, not {table.shape[1]}.")
            inputs = [_decode_payload(image, index) for index, image in enumerate(table.iloc[:, 0])]
            results = self.recognizer.predict(inputs, **params)
        except InputError as error:  # The server then responds with status 400 and the message.
            raise MlflowException.invalid_parameter_value(str(error)) from None
        return pd.DataFrame(
            {"image": index, "rank": rank, **asdict(prediction)}
            for index, predictions in enumerate(results)
            for rank, prediction in enumerate(predictions, 1)
        )


def _decode_payload(image: object, index: int) -> bytes | Image.Image:
    """Return an image's content from bytes, base64 or a data URI.

    Text is never treated as a path, because it may come from a remote request.
    """
    payload = image.encode(errors="replace") if isinstance(image, str) else image
    if isinstance(payload, bytes) and not _TEXT_IMAGE_HEADER.match(payload):
        encoded = b"".join(_DATA_URI_PREFIX.sub(b"", payload).split()).rstrip(b"=")
        with suppress(ValueError):
            padding = b"=" * (-len(encoded) % 4)
            return base64.b64decode(encoded + padding, altchars=b"-_", validate=True)
    if isinstance(image, bytes | Image.Image):
        return image
    raise InputError(
        f"The image at index {index} is not a file's content as bytes, base64 or a data URI. "
        "This model opens no paths or URLs. Pass Path(name).read_bytes()."
    )


_load_pyfunc = PyfuncRecognizer  # MLflow calls this name.
