"""What the template needs to show the panels of a `Pictures` block."""

import base64
import io

from PIL import Image

from trainvet.pictures.canvas import tile_zoom
from trainvet.pictures.colouring import HEAT
from trainvet.pictures.sheets import Panel, Tile

HEAT_STOPS = ",".join(f"#{colour}" for colour in HEAT)


def data_url(tile: Tile) -> str:
    data = io.BytesIO()
    Image.fromarray(tile.pixels).save(data, "PNG", compress_level=3)
    return "data:image/png;base64," + base64.b64encode(data.getvalue()).decode()


def zoom(panel: Panel) -> int:
    return tile_zoom([tile for grid in panel.grids for tile in grid.tiles])
