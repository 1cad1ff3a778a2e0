"""A test object: an inclusion of uniform gel in another gel, as physicists scan to check a scanner's volumes."""

import numpy as np

from spaem.phantoms.ultrasound.gland import BodyCoordinates, Gland, Probe, make_rotation_matrix
from spaem.phantoms.ultrasound.sampling import Grid, ParameterSampler, gaussian, smooth_step
from spaem.phantoms.ultrasound.scanner import Medium


class GelInclusion(Gland):
    """A tapered ellipsoid that the probe does not touch. `stretch` scales its three half-axes."""

    def __init__(self, draw: ParameterSampler, probe: Probe, stretch: tuple[float, float, float] = (1, 1, 1)) -> None:
        super().__init__(draw, probe)
        roll = draw(-70, 70) * probe.is_end_fire * draw.draw_bernoulli(0.5)
        self.half_axes = (
            np.array(self.half_axes) * np.array([draw(0.9, 1.25), draw(0.9, 1.2), draw(0.8, 1)]) * stretch
        ).tolist()
        rotation = make_rotation_matrix(0, 1, draw(-15, 15)) @ make_rotation_matrix(1, 2, roll)
        self._to_body = (rotation / self.half_axes).T.tolist()
        height = probe.radius + draw(3, 15, 6) + float(np.linalg.norm(rotation[1] * self.half_axes))
        self.centre = 0, height, draw(-6, 6) + draw(-20, 20) * bool(roll)
        self._lateral_bend = self._axial_bend = self._base_lift = self._neck_indentation = self.fat_mm = 0
        self._exponents, self._taper = (2, 2), (draw(0, 0.12), draw(0, 0.12), 0)
        self._surface_noise, self._base_swelling = (self._surface_noise[0], 0), (0, 0)


class Gel(Medium):
    """`contrast_db` is the inclusion's echo level above that of its surroundings."""

    has_contact_artefacts = False  # Gel holds no gas, and lies evenly on the probe.

    def __init__(
        self, draw: ParameterSampler, gland: Gland, grid: Grid, body: BodyCoordinates, contrast_db: float
    ) -> None:
        super().__init__(grid)
        edge_mm = 0.5 * grid.spacing[1]
        inside = smooth_step(-body.signed_distance / edge_mm)
        brighter_gel_db = draw(1, 7)
        self.echo = (
            brighter_gel_db
            - max(contrast_db, 0)
            + contrast_db * inside
            + draw(0, 0.6) * draw.draw_noise(14).evaluate(grid)
        )
        self.attenuation = draw(-0.05, 0.12) * inside
        self.texture_std = np.full_like(self.echo, draw(0, 0.5))
        if draw.draw_bernoulli(0.49):  # An empty urethra, which a freehand probe may cut lengthways.
            axial = body.left if gland.probe.is_end_fire and draw.draw_bernoulli(0.6) else body.superior
            lateral = body.superior if axial is body.left else body.left
            course = body.anterior - draw(-0.2, 0.2) - draw(0, 0.2) * axial**2
            tube = smooth_step(
                (draw(2, 4) - np.hypot(course * gland.half_axes[1], lateral * gland.half_axes[2])) / edge_mm
            )
            self.echo += tube * (draw(-30, -15) - self.echo)
            self.attenuation += draw(0, 1.5) * tube * inside
        if draw.draw_bernoulli(0.4):  # The container's wall.
            wall = grid.y - gland.centre[1] - max(gland.half_axes) - draw(2, 12) + draw(0, 0.012) * grid.x**2
            self.echo += gaussian(wall / draw(0.7, 1.8)) * (brighter_gel_db + draw(-3, 8) - self.echo)
