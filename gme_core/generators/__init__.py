"""The networks that give a new ad its ID vector, by name.

Each one's docstring is its equation. Index 0 is the ad and 1..N are its neighbors. z is an ad's concatenated attribute
embeddings, and p its trained ID vector. EG, the embedding generator, and GAT, graph attention, are in `layers.py`.
"""

from collections.abc import Callable

from gme_core.generators.base import Blueprint, Generator
from gme_core.generators.gme_a import GmeA
from gme_core.generators.gme_g import GmeG
from gme_core.generators.gme_p import GmeP
from gme_core.generators.gme_r import GmeR
from gme_core.generators.meta_emb import MetaEmb
from gme_core.generators.ngb_emb import NgbEmb
from gme_core.generators.rnd_emb import RndEmb

GENERATORS: dict[str, Callable[[Blueprint], Generator]] = {
    "rnd-emb": RndEmb,
    "meta-emb": MetaEmb,
    "ngb-emb": NgbEmb,
    "gme-p": GmeP,
    "gme-g": GmeG,
    "gme-a": GmeA,
    "gme-r": GmeR,
}
