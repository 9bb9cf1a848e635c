"""The choices of ``--recipe``: a model, its optimizer and its augmentation.

The public names are those of ``everyrank.cifar``.
"""

from .lenet import Recipe
from .quick import BEST, FAST

RECIPES: dict[str, Recipe] = {recipe.name: recipe for recipe in (Recipe(), FAST, BEST)}
