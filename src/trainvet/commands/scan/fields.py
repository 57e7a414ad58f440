"""The names that the layout imports."""

from trainvet.stats.across_files.path_stats import PathStats as Merged
from trainvet.stats.across_files.path_stats import shape_text

__all__ = ["Merged", "shape_text"]
