"""A row of the engines' FP8 cache: e4m3 values, a float32 scale for each group of them, and bf16 rotary features."""

LATENT_SIZE = 512
GROUP_SIZE = 128
ROTARY_SIZE = 64
SCALES_OFFSET = LATENT_SIZE
ROTARY_OFFSET = SCALES_OFFSET + 4 * LATENT_SIZE // GROUP_SIZE
ROW_BYTES = ROTARY_OFFSET + 2 * ROTARY_SIZE
