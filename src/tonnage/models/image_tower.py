"""A model's image encoder and its projector, as the planner and the runner see them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ImageTower:
    token: int  # the prompt's placeholder for one row of an image
