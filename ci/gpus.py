"""Which package is tested on which GPU. Both the nox sessions and the GitHub workflow follow these tables."""

from typing import NamedTuple


class Card(NamedTuple):
    name: str
    vendor: str
    capability: tuple[int, int]


class Requirement(NamedTuple):
    capability: tuple[int, int]
    or_later: bool

    def __str__(self) -> str:
        return f"an NVIDIA GPU of {_architecture(self.capability)}{' or later' if self.or_later else ''}"

    def is_met_by(self, card: Card) -> bool:
        # AMD's cards report capabilities too: an MI250 says 9.0, as an H100 does.
        if card.vendor != "nvidia":
            return False
        return card.capability >= self.capability if self.or_later else card.capability == self.capability


GPU_FOR = {
    "forgetting_attn": Requirement((8, 0), or_later=True),
    "fp8_index": Requirement((9, 0), or_later=False),
    "fused_softmax": Requirement((8, 0), or_later=True),
    "padded_attn": Requirement((8, 0), or_later=True),
    "rotary": Requirement((8, 0), or_later=True),
}
# The self-hosted runners, by label. A package is tested on each one that meets its requirement.
RUNNERS = {"sm90": (9, 0)}
# Every tile row is compiled with each of these.
TRITONS = {"oldest": "3.6.0", "3.7": "3.7.1", "3.8": "3.8.0", "newest": "3.9.0"}


def check_card(package: str, card: Card | None) -> None:
    """Exit with a failure unless `card` is one that `package`'s GPU tests are meant for."""
    if package not in GPU_FOR:
        raise SystemExit(f"{package} has no row in the table of ci/gpus.py.")
    if card is None:
        found = "no GPU"
    elif GPU_FOR[package].is_met_by(card):
        return
    else:
        found = f"{card.name} ({_architecture(card.capability) if card.vendor == 'nvidia' else card.vendor})"
    raise SystemExit(
        f"The GPU tests of {package} need {GPU_FOR[package]}, but torch sees {found}. No test was run.\n"
        f'Choose a card with CUDA_VISIBLE_DEVICES, or test on the CPU with: nox -s "tests({package})"'
    )


def _architecture(capability: tuple[int, int]) -> str:
    return f"sm{capability[0]}{capability[1]}"
