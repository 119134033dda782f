"""The number formats. Recipes, plans and manifests hold their names, and code asks these values what follows."""

from dataclasses import dataclass


@dataclass(frozen=True)
class NumberFormat:
    name: str
    dtype: str  # As NumPy and ml_dtypes name it.
    opset: int = 13  # The first that has it in convolutions, or in Q/DQ with a scale for each channel.
    largest_code: float = 0.0  # Of a quantized format, whose values are codes times a scale.
    instead: tuple[str, ...] = ()  # What to use, before FP32, on a target that lacks it.
    in_tensorrt8: bool = True
    block: int = 0  # How many weights share a scale by default, where not a whole channel does.
    has_block_inputs: bool = False  # Whether a layer's input is quantized in blocks too, as the engine runs.

    @property
    def is_quantized(self) -> bool:
        return self.largest_code > 0

    @property
    def least_code(self) -> float:
        """INT4 has too few codes to leave one unused."""
        return -self.largest_code - (self.dtype == "int4")

    @property
    def is_integer(self) -> bool:
        return self.dtype.startswith("int")

    @property
    def is_half(self) -> bool:
        return self.dtype.endswith("float16")


_ALL = (
    INT8 := NumberFormat("int8", "int8", largest_code=127, instead=("fp16",)),
    FP8 := NumberFormat("fp8", "float8_e4m3fn", 19, 448, instead=("int8", "fp16"), in_tensorrt8=False),
    INT4 := NumberFormat("int4", "int4", 21, 7, ("int8", "fp16"), in_tensorrt8=False, block=128),
    NVFP4 := NumberFormat(
        "nvfp4", "float4_e2m1fn", 23, 6, ("int4", "int8", "fp16"), in_tensorrt8=False, block=16, has_block_inputs=True
    ),
    FP16 := NumberFormat("fp16", "float16"),
    NumberFormat("bf16", "bfloat16", 22, instead=("fp16",), in_tensorrt8=False),
    FP32 := NumberFormat("fp32", "float32"),
)
FORMATS = {each.name: each for each in _ALL}
