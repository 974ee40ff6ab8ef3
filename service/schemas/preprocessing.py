"""Reads `preprocessor_config.json` as transformers' image processors read it.

The file leaves out whatever its class has as a default, and some classes have a resize rule of their own. A class that
is not listed here is therefore refused: its file alone does not say what it does.
"""

from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from service.core.errors import Invalid, listing, quote

MOST_PREPARED_SIDE = 2048

_Side = Annotated[int, Field(ge=1, le=MOST_PREPARED_SIDE)]
_Size = _Side | tuple[_Side, _Side] | dict[str, _Side | None]
_Channels = float | tuple[float, float, float]

_IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
_CROPPED = {"default_to_square": False, "do_center_crop": True}
_CLIP = _CROPPED | {
    "size": {"shortest_edge": 224},
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_MOBILENET = _CROPPED | {"size": {"shortest_edge": 256}, "resample": 2}
# Where each class's defaults differ from those of `_Options`.
PROCESSORS: dict[str, dict[str, Any]] = {
    "Beit": {},
    "Bit": _CLIP,
    "CLIP": _CLIP,
    "ConvNext": {"size": {"shortest_edge": 384}, "default_to_square": False, "crop_pct": 0.875},
    "DeiT": {"size": (256, 256), "do_center_crop": True},
    "EfficientNet": {"size": (346, 346), "crop_size": 289, "rescale_offset": False, "include_top": True},
    "Levit": _CROPPED | _IMAGENET | {"size": {"shortest_edge": 224}},
    "MobileNetV1": _MOBILENET,
    "MobileNetV2": _MOBILENET,
    "PoolFormer": _CROPPED | _IMAGENET | {"size": {"shortest_edge": 224}, "crop_pct": 0.9},
    "Segformer": _IMAGENET | {"size": (512, 512), "resample": 2},
    "Siglip": {"default_to_square": False},
    "ViT": {"resample": 2},
}
# A file that names no class gets that of the `model_type` in config.json.
MODEL_TYPES = {name.lower(): name for name in PROCESSORS if not name.startswith("MobileNet")} | {
    **dict.fromkeys(("dinat", "ijepa", "swiftformer", "swin", "swinv2", "vit_msn"), "ViT"),
    **dict.fromkeys(("convnextv2", "cvt", "regnet", "resnet"), "ConvNext"),
    **dict.fromkeys(("dinov2", "focalnet", "hiera"), "Bit"),
    "data2vec-vision": "Beit",
    "mobilenet_v1": "MobileNetV1",
    "mobilenet_v2": "MobileNetV2",
}
# Every image is converted to RGB, and only segmentation maps have labels to reduce.
_HARMLESS_STEPS = ("do_convert_rgb", "do_reduce_labels")
# From this size on, ConvNext resizes to a square and does not crop.
_CONVNEXT_SQUARE = 384


class ImageSteps(BaseModel, frozen=True):
    """What turns an RGB picture into a model's input, in this order. Sizes are a height and a width."""

    # One number is the length of the shorter side.
    resize: int | tuple[int, int] | None
    # One of pillow's filters.
    resample: int
    # Each is taken from the centre, and filled with black where the picture is smaller.
    crops: tuple[tuple[int, int], ...]
    # A channel's byte becomes byte * scale + shift.
    scale: tuple[float, ...]
    shift: tuple[float, ...]
    # The channels, height and width of the result.
    shape: tuple[int, int, int]


class _Options(BaseModel, allow_inf_nan=False):
    do_resize: bool = True
    size: _Size = (224, 224)
    default_to_square: bool = True
    resample: Annotated[int, Field(ge=0, le=5)] = 3
    do_center_crop: bool = False
    crop_size: _Size = 224
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: _Channels = 0.5
    image_std: _Channels = 0.5
    # Only a class that has a default for one of these reads it.
    crop_pct: Annotated[float, Field(ge=0.25, le=4)] = 1
    rescale_offset: bool = False
    include_top: bool = False


# A null does not mean the class's default: it turns a step off.
_NULLS = {key: False for key, field in _Options.model_fields.items() if field.annotation is bool} | {"crop_pct": 1}


def read_preprocessor(document: dict[str, Any], model_type: object = None) -> ImageSteps:
    """`model_type` is that of config.json, which decides the class if the document names none."""
    processor = _processor(document, model_type)
    options = _options(document, PROCESSORS[processor])
    resize, crops = _resizing(processor, options) if options.do_resize else (None, [])
    if options.do_center_crop and processor != "Segformer":
        crop = _size("crop_size", options.crop_size, is_square=True)
        if isinstance(crop, int):
            raise _unsupported("has a `crop_size` without a height and a width")
        crops.append(crop)
    result = crops[-1] if crops else resize
    if not isinstance(result, tuple):
        raise _unsupported("leaves images of different sizes, by its `do_resize`, `size` and `do_center_crop`")
    scale, shift = _scaling(options)
    return ImageSteps(
        resize=resize, resample=options.resample, crops=tuple(crops), scale=scale, shift=shift, shape=(3, *result)
    )


def _unsupported(cause: str) -> Invalid:
    remedy = "correct the file, or set `task` to none and send prepared tensors as `inputs`"
    return Invalid("unsupported_preprocessing", f"preprocessor_config.json {cause}; {remedy}")


def _processor(document: dict[str, Any], model_type: object) -> str:
    named = document.get("image_processor_type") or document.get("feature_extractor_type")
    if not named:
        if str(model_type) not in MODEL_TYPES:
            raise _unsupported(f"has no `image_processor_type`, and none is known for the model {quote(model_type)}")
        return MODEL_TYPES[str(model_type)]
    name = str(named).removesuffix("Fast").removesuffix("ImageProcessor").removesuffix("FeatureExtractor")
    if name not in PROCESSORS:
        raise _unsupported(f"names {quote(named)}, which is not among the supported classes ({', '.join(PROCESSORS)})")
    return name


def _options(document: dict[str, Any], defaults: dict[str, Any]) -> _Options:
    steps = [
        key
        for key, value in document.items()
        if value
        and (key.startswith("do_") or key in ("auto_map", "use_square_size"))
        and key not in (*_Options.model_fields, *_HARMLESS_STEPS)
    ]
    if steps:
        raise _unsupported(f"asks for {listing(steps)}, which is not supported")
    ignored = {"crop_pct", "rescale_offset", "include_top"} - defaults.keys()
    stated = {key: _NULLS.get(key) if value is None else value for key, value in document.items()}
    stated = {key: value for key, value in stated.items() if value is not None and key not in ignored}
    try:
        return _Options.model_validate(defaults | stated)
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        raise _unsupported(f"has the `{key}` {quote(stated[key])}, which is not supported") from None


def _size(key: str, size: _Size, is_square: bool) -> int | tuple[int, int]:
    if not isinstance(size, dict):
        return (size, size) if isinstance(size, int) and is_square else size
    sides = {name: side for name, side in size.items() if side}
    if sides.keys() == {"height", "width"}:
        return sides["height"], sides["width"]
    if sides.keys() == {"shortest_edge"}:
        return sides["shortest_edge"]
    raise _unsupported(f"has the `{key}` {quote(size)}, and only a height with a width, or shortest_edge, is supported")


def _resizing(processor: str, options: _Options) -> tuple[int | tuple[int, int], list[tuple[int, int]]]:
    """The size to resize to, and any crop that the class makes part of resizing."""
    size = _size("size", options.size, options.default_to_square)
    match processor, size:
        case "ConvNext", int(side) if side < _CONVNEXT_SQUARE:
            return max(1, int(side / options.crop_pct)), [(side, side)]
        case "ConvNext", int(side):
            return (side, side), []
        case "ConvNext", _:
            raise _unsupported("has a `size` without the shortest_edge that ConvNext needs")
        case "Levit", int(side):
            return int(256 / 224 * side), []
        case "PoolFormer", _:
            sides = (size, size) if isinstance(size, int) else size
            height, width = (max(1, int(side / options.crop_pct)) for side in sides)
            return (height if sides[0] == sides[1] else (height, width)), []
    return size, []


def _scaling(options: _Options) -> tuple[tuple[float, ...], tuple[float, ...]]:
    scale, shift, deviation = np.ones(3), np.zeros(3), np.array(options.image_std)
    if (options.do_normalize or options.include_top) and not deviation.all():
        raise _unsupported("has a 0 in its `image_std`")
    if options.do_rescale:
        scale, shift = scale * options.rescale_factor, shift - options.rescale_offset
    if options.do_normalize:
        scale, shift = scale / deviation, (shift - options.image_mean) / deviation
    if options.include_top:
        scale, shift = scale / deviation, shift / deviation
    return tuple(scale.tolist()), tuple(shift.tolist())
