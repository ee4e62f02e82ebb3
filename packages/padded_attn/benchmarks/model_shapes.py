"""The attention layers of public models, a fixed list of calls to them, and a seeded draw of others."""

import random
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

Padding: TypeAlias = Literal["right", "left", "prompt"] | None
"""Real lengths run evenly from all the keys down to half. "prompt" pads only the text that precedes an image."""

_PROMPT_TOKENS = 512
_MOST_FLOPS = 3.5e12  # About 10 ms on an H100.
_MOST_BYTES = 3e9


class Shape(NamedTuple):
    name: str
    batch: int
    queries: int
    keys: int
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    causal: bool
    backward: bool
    dtype: torch.dtype
    padding: Padding

    def __str__(self) -> str:
        tokens = f"S={self.keys}" if self.queries == self.keys else f"Sq={self.queries}, Sk={self.keys}"
        heads = f"{self.heads}" if self.heads == self.key_heads else f"{self.heads}/{self.key_heads}"
        size = f"{self.key_size}" if self.key_size == self.value_size else f"{self.key_size}/{self.value_size}"
        dtype = {torch.float16: ", fp16", torch.float32: ", fp32"}.get(self.dtype, "")
        padding = f", {self.padding}-padded" if self.padding else ""
        return f"{self.name}: B={self.batch}, {tokens}, {heads} heads of {size}{dtype}{padding}"

    def inputs(self, device: str = "cuda") -> list[Tensor]:
        """q, k and v, each `[batch, tokens, heads, head size]`."""
        shapes = [
            (self.queries, self.heads, self.key_size),
            (self.keys, self.key_heads, self.key_size),
            (self.keys, self.key_heads, self.value_size),
        ]
        return [torch.randn(self.batch, *shape, device=device, dtype=self.dtype) for shape in shapes]

    def key_mask(self, device: str = "cuda") -> Tensor | None:
        if self.padding is None:
            return None
        span = min(_PROMPT_TOKENS, self.keys // 2) if self.padding == "prompt" else self.keys
        positions = torch.arange(self.keys, device=device)
        lengths = torch.linspace(span, span / 2, self.batch, device=device).ceil()
        mask = (positions < lengths[:, None]) | (positions >= span)
        return mask.flip(1) if self.padding == "left" else mask

    def query_mask(self, device: str = "cuda") -> Tensor | None:
        """Only self-attention over whole sequences has padded queries."""
        return self.key_mask(device) if self.queries == self.keys else None

    def fits(self) -> bool:
        """Whether a call takes under about 10 ms and 4 GB on an H100, even with a key head for every query head."""
        pairs = self.queries * (self.keys - self.queries / 2 if self.causal else self.keys)
        # Below 64, a head's time goes to its exponentials. Float32 takes three passes at half the rate, in small tiles.
        flops = 2 * pairs * max(self.key_size + self.value_size, 128) * (12 if self.dtype == torch.float32 else 1)
        size: float = (self.queries + self.keys) * (self.key_size + self.value_size) * self.dtype.itemsize
        if self.backward:
            flops, size = 3.5 * flops, 2.5 * size
        return self.batch * self.heads * flops <= _MOST_FLOPS and self.batch * self.heads * size <= _MOST_BYTES


class Model(NamedTuple):
    heads: int
    key_heads: int
    key_size: int
    lengths: Sequence[int]
    """The usual numbers of queries. A range means that any length in it is usual."""
    context: Sequence[int] = ()
    """Likewise of keys, in cross-attention."""
    value_size: int | None = None
    causal: bool = False
    padding: Padding = None
    """How a batch is padded, if it ever is. Causal models pad on the right to train, and on the left to generate."""
    dtypes: Sequence[torch.dtype] = (torch.bfloat16,)
    shards: Sequence[int] = (1,)
    """The usual numbers of GPUs among which the heads are divided."""


def _decoder(heads: int, key_heads: int, size: int, longest: int, shards: Sequence[int] = (1,)) -> Model:
    return Model(heads, key_heads, size, range(128, longest + 1), causal=True, shards=shards)


_FP16 = (torch.float16,)
_ANY = (torch.bfloat16, torch.float16, torch.float32)  # Small models often run as they were saved, in float32.

MODELS = {
    # Language
    "Llama-2-7B": _decoder(32, 32, 128, 4096, (1, 2))._replace(dtypes=_FP16),
    "Llama-3.1-8B": _decoder(32, 8, 128, 131072, (1, 2)),
    "Llama-3.1-70B": _decoder(64, 8, 128, 131072, (2, 4, 8)),
    "Llama-3.2-1B": _decoder(32, 8, 64, 131072),
    "Qwen2.5-7B": _decoder(28, 4, 128, 32768, (1, 2, 4)),
    "Qwen3-0.6B": _decoder(16, 8, 128, 32768),
    "Qwen3-30B-A3B": _decoder(32, 4, 128, 32768, (1, 2, 4, 8)),
    "Gemma-2B": _decoder(8, 1, 256, 8192),
    "Gemma-7B": _decoder(16, 16, 256, 8192, (1, 2)),
    "Phi-2": _decoder(32, 32, 80, 2048)._replace(dtypes=_FP16),
    "Phi-3-mini": _decoder(32, 32, 96, 131072),
    "Falcon-7B": _decoder(71, 1, 64, 2048),
    "StarCoder": _decoder(48, 1, 128, 8192, (1, 2, 4)),
    "DeepSeek-V3": _decoder(128, 128, 192, 131072, (4, 8, 16))._replace(value_size=128),
    "GPT-2": _decoder(12, 12, 64, 1024)._replace(dtypes=_ANY),
    "BERT-base": Model(12, 12, 64, range(32, 513), padding="right", dtypes=_ANY),
    "MiniLM-L6": Model(12, 12, 32, range(16, 257), padding="right", dtypes=_ANY),
    # Vision
    "ViT-B/16": Model(12, 12, 64, (197, 577), dtypes=_ANY),
    "DINOv2-L": Model(16, 16, 64, (257, 1370), dtypes=_ANY),
    "SigLIP-so400m": Model(16, 16, 72, (256, 729, 1024)),
    "Qwen2-VL vision": Model(16, 16, 80, range(256, 16385, 4)),
    "DETR cross": Model(8, 8, 32, (100,), range(600, 1765), padding="right", dtypes=_ANY),
    # The latents attend to themselves, and to 256 patches from each frame.
    "OpenFlamingo resampler": Model(8, 8, 64, (64,), range(64 + 256, 64 + 256 * 257, 256)),
    # Diffusion
    "SD-1.5": Model(8, 8, 40, (4096, 6144, 9216), dtypes=_FP16),
    "SDXL": Model(20, 20, 64, (988, 1008, 1024), dtypes=_FP16),
    "SDXL cross": Model(10, 10, 64, (3952, 4032, 4096), (77,), dtypes=_FP16),
    "DiT-XL/2": Model(16, 16, 72, (256, 1024)),
    "PixArt-Sigma cross": Model(16, 16, 72, (1024, 4096, 16384), (300,), padding="right", dtypes=_FP16),
    "FLUX.1": Model(24, 24, 128, (1536, 2816, 4608), shards=(1, 2, 4)),
    "Chroma": Model(24, 24, 128, (1536, 2816, 4608), padding="prompt"),
    "Wan2.1-14B": Model(40, 40, 128, (14040, 20280, 32760), shards=(4, 8)),
    # Speech
    "Whisper-large encoder": Model(20, 20, 64, (1500,), dtypes=_FP16),
    "Whisper-large cross": Model(20, 20, 64, range(1, 449), (1500,), dtypes=_FP16),
    "wav2vec2-large": Model(16, 16, 64, range(99, 1500), padding="right", dtypes=_ANY),
    # Protein
    "ESM-2-150M": Model(20, 20, 32, range(64, 1025), padding="right", dtypes=_ANY),
    "ESM-2-650M": Model(20, 20, 64, range(64, 1025), padding="right", dtypes=_ANY),
}


def _shape(
    model: str,
    phase: str,
    batch: int,
    queries: int,
    keys: int | None = None,
    *,
    shards: int = 1,
    padded: bool = False,
    dtype: torch.dtype | None = None,
) -> Shape:
    layer, backward = MODELS[model], phase == "training"
    padding: Padding = ("right" if backward else "left") if layer.causal else layer.padding
    return Shape(
        name=f"{model}, {phase}" + (f" on {shards} GPUs" if shards > 1 else ""),
        batch=batch,
        queries=queries,
        keys=keys or queries,
        heads=layer.heads // shards,
        key_heads=max(layer.key_heads // shards, 1),  # With too few to go round, they are replicated.
        key_size=layer.key_size,
        value_size=layer.value_size or layer.key_size,
        causal=layer.causal,
        backward=backward,
        dtype=dtype or layer.dtypes[0],
        padding=padding if padded else None,
    )


SHAPES = [
    _shape("Llama-3.1-8B", "training", 2, 4096),
    _shape("Llama-3.1-70B", "training", 1, 8192, shards=8),
    _shape("Qwen2.5-7B", "training", 4, 1423, padded=True),
    _shape("Qwen3-0.6B", "training", 8, 512, padded=True),
    _shape("Gemma-7B", "training", 2, 2048),
    _shape("Phi-2", "training", 4, 1024, padded=True),
    _shape("StarCoder", "training", 1, 4096),
    _shape("DeepSeek-V3", "training", 1, 4096, shards=4),
    _shape("GPT-2", "training", 12, 1024),
    _shape("Llama-3.1-8B", "prefill", 1, 8192),
    _shape("Llama-3.2-1B", "prefill", 1, 347),
    _shape("Phi-3-mini", "prefill", 4, 1000, padded=True),
    _shape("Gemma-2B", "prefill", 1, 3000),
    _shape("DeepSeek-V3", "prefill", 1, 8192, shards=8),
    _shape("Llama-3.1-8B", "chunked prefill", 1, 128, 32768),
    _shape("Llama-3.1-70B", "chunked prefill", 1, 2048, 16384, shards=4),
    _shape("Qwen3-30B-A3B", "chunked prefill", 1, 512, 6221),
    _shape("Llama-3.1-8B", "speculation", 1, 24, 32768),
    _shape("Qwen2.5-7B", "speculation", 8, 5, 4101, padded=True),
    _shape("Llama-3.1-70B", "speculation", 16, 4, 8192, shards=8),
    _shape("Llama-2-7B", "decoding", 1, 1, 1537),
    _shape("Llama-3.1-8B", "decoding", 32, 1, 4096, padded=True),
    _shape("Llama-3.1-70B", "decoding", 1, 1, 131072, shards=4),
    _shape("Qwen3-30B-A3B", "decoding", 64, 1, 2049, shards=2, padded=True),
    _shape("Gemma-7B", "decoding", 8, 1, 3001, padded=True),
    _shape("Falcon-7B", "decoding", 16, 1, 2000),
    _shape("BERT-base", "training", 32, 256, padded=True),
    _shape("BERT-base", "training", 16, 384, padded=True, dtype=torch.float32),
    _shape("MiniLM-L6", "inference", 128, 93, padded=True, dtype=torch.float16),
    _shape("ViT-B/16", "training", 128, 197),
    _shape("DINOv2-L", "inference", 8, 1370, dtype=torch.float32),
    _shape("SigLIP-so400m", "inference", 16, 729),
    _shape("Qwen2-VL vision", "inference", 1, 4784),
    _shape("DETR cross", "training", 8, 100, 1050, padded=True),
    _shape("OpenFlamingo resampler", "training", 1, 64, 49216),
    _shape("SD-1.5", "inference", 2, 4096),
    _shape("SDXL", "inference", 2, 1024),
    _shape("SDXL cross", "training", 4, 4096, 77),
    _shape("DiT-XL/2", "training", 32, 256),
    _shape("PixArt-Sigma cross", "inference", 2, 4096, 300, padded=True),
    _shape("FLUX.1", "training", 1, 4608),
    _shape("Chroma", "inference", 2, 4608, padded=True),
    _shape("Wan2.1-14B", "inference", 1, 32760, shards=8),
    _shape("Whisper-large encoder", "inference", 8, 1500),
    _shape("Whisper-large cross", "decoding", 8, 1, 1500),
    _shape("wav2vec2-large", "training", 8, 749, padded=True),
    _shape("ESM-2-150M", "inference", 16, 611, padded=True),
    _shape("ESM-2-650M", "training", 8, 1024, padded=True),
]


def draw(seed: int, count: int) -> list[Shape]:
    """`count` different shapes that are not in `SHAPES`. With one seed, a longer list starts with the shorter."""
    rng = random.Random(seed)
    shapes: list[Shape] = []
    while len(shapes) < count:
        shape = _draw_one(rng)
        if shape.fits() and shape not in SHAPES and shape not in shapes:
            shapes.append(shape)
    return shapes


def _draw_one(rng: random.Random) -> Shape:
    name, model = rng.choice(list(MODELS.items()))
    phases = ["training", "prefill", "chunked prefill"] if model.causal else ["training", "inference"]
    if model.causal and model.value_size is None:  # Latent attention decodes in another form, with keys of 576.
        phases += ["speculation", "decoding", "decoding"]
    phase = rng.choice(phases)
    queries = _length(rng, model.lengths)
    keys = _length(rng, model.context) if model.context else queries
    if phase == "chunked prefill":
        queries = rng.choice([chunk for chunk in (64, 128, 256, 512, 1024, 2048) if chunk < keys])
    elif phase == "speculation":
        queries = rng.choice((2, 3, 4, 5, 8, 16, 17, 24, 32))
    elif phase == "decoding":
        queries = 1
    # Batches shrink as sequences grow, to at most 32768 new tokens. A server prefills a long prompt on its own.
    most = 1 if phase == "chunked prefill" else 32768 // queries
    batch = rng.choice([size for size in (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128) if size <= max(most, 1)])
    padded = batch > 1 and rng.random() < 0.65  # About a third of all, as many models and batches never pad.
    shards, dtype = rng.choice(model.shards), rng.choice(model.dtypes)
    return _shape(name, phase, batch, queries, keys, shards=shards, padded=padded, dtype=dtype)


def _length(rng: random.Random, usual: Sequence[int]) -> int:
    if not isinstance(usual, range):
        return rng.choice(usual)
    # Each doubling is as likely as the next, and people often choose powers of two.
    length = round(usual[0] * (usual[-1] / usual[0]) ** rng.random())
    power = 1 << length.bit_length()
    return power if power in usual and rng.random() < 0.4 else usual[(length - usual[0]) // usual.step]
