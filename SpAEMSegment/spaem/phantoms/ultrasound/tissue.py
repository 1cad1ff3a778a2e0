"""The acoustic properties of the gland and of the pelvis around it."""

import numpy as np

from spaem.phantoms.ultrasound.gland import BodyCoordinates, Gland
from spaem.phantoms.ultrasound.sampling import Grid, ParameterSampler, gaussian, smooth_max, smooth_step
from spaem.phantoms.ultrasound.scanner import Medium


class Tissue(Medium):
    """Paints one structure over another. If `has_gland` is False, fat replaces the gland."""

    def __init__(
        self, draw: ParameterSampler, gland: Gland, grid: Grid, body: BodyCoordinates, has_gland: bool = True
    ) -> None:
        super().__init__(grid)
        self._draw, self._gland, self._body = draw, gland, body
        self._depth = gland.probe.compute_depth(grid)
        self._edge_mm = 0.7 * grid.spacing[1]
        self._coarse_noise, self._patch_noise, self._gap_noise = (
            draw.draw_noise(size).evaluate(grid) for size in (16, 8, 9)
        )
        self._blob_noise, self._fine_noise = (
            draw.draw_noise(draw(3, 5)).evaluate(grid),
            draw.draw_noise([3, 1.5, 2.2]).evaluate(grid),
        )
        self._lateral = np.abs(body.left)
        self.texture_std = draw(0.9, 2.5) * np.exp(0.25 * self._blob_noise)
        # The boundary has gaps, and it nearly vanishes where it lies in the plane of the slices.
        ends = np.abs(grid.z - gland.centre[0]) / gland.half_length - draw(0.65, 1.05, 1)
        self._visibility = smooth_step(draw(0.5, 2.5, 2) - 1.3 * self._gap_noise) * (
            1 - draw(0.3, 1, 0.6) * smooth_step(6 * ends)
        )
        # The visible boundary is displaced from the true one, except where a median lobe is outlined by urine.
        error = draw(0.2, 1.6, 0.2) * self._patch_noise + draw(1, 3.5, 1) * (1 - self._visibility) * draw.draw_noise(
            11
        ).evaluate(grid)
        self._lobe_weight = smooth_step(2 - gland.compute_lobe_distance(body) / 4) if gland.median_lobe else 0.0
        error *= 1 - 0.85 * self._lobe_weight
        self._apparent_distance = body.signed_distance + error + draw(-0.5, 0.9, 0)
        distance = self._apparent_distance if has_gland else self._depth + 12
        self._paint_fat_and_muscle(distance)
        self._paint_pelvic_floor()
        self._paint_seminal_vesicles()
        self._paint_rectum(distance)
        self._paint_bladder(distance)
        self._paint_pubic_bone(distance)
        if has_gland:
            self._paint_gland()

    def _draw_fibres(self, level_distance: np.ndarray) -> np.ndarray:
        """Return thin, broken sheets of about unit variance that follow the level surfaces of `level_distance`."""
        profiles = self._draw.draw_noise(8).evaluate((np.zeros(1), np.array([0, 64, 128]), np.arange(256)))[0]
        layer = (level_distance * (8 / self._draw(0.6, 1.3)) + 2 * self._blob_noise).astype(np.intp) & 255
        first, second, third = (profile[layer] for profile in profiles)
        return 0.7 * (
            np.tanh(self._blob_noise) * first + np.tanh(self._patch_noise) * second + np.tanh(self._gap_noise) * third
        )

    def _compute_ellipsoid_level(
        self, centre: tuple[float, ...], half_axes: tuple[float, ...], is_bilateral: bool = False
    ) -> np.ndarray:
        """Return a level that is below 1 inside. `centre` and `half_axes` are in half-axes of the gland."""
        coordinates = self._body.superior, self._body.anterior, self._lateral if is_bilateral else self._body.left
        first, second, third = (np.square((a - b) / c) for a, b, c in zip(coordinates, centre, half_axes, strict=True))
        return np.sqrt(first + second + third)

    def _paint_fat_and_muscle(self, distance: np.ndarray) -> None:
        draw, (superior, anterior, _, _) = self._draw, self._body
        level = draw(-4, 5, 1) if self._gland.probe.is_end_fire else draw(-3, 6, 3.5)
        self.echo += level + draw(1, 3) * self._coarse_noise + draw(0.5, 1.8) * self._blob_noise
        self.echo += draw(0.6, 2) * self._fine_noise
        distant = smooth_step(distance / 6 - 2)
        self.echo -= draw(0, 10, 2) * distant
        self.texture_std *= 1 - draw(0.1, 0.7) * distant
        sheets = self._draw_fibres(distance + draw(0.08, 0.25) * np.minimum(distance, 15) * self._coarse_noise)
        self.echo += draw(1.2, 3.4) * sheets * (0.3 + 0.7 * gaussian(distance / 15) * self._visibility)

        # The obturator muscles and the bone behind them bound the pelvis on both sides.
        beyond = (self._lateral - 1) * self._gland.half_axes[2] - draw(5, 16) + 2 * self._coarse_noise
        beyond += draw(-2, 5) * anterior + draw(0, 3) * anterior**2 - draw(0, 5) * superior
        fibres = self._draw_fibres(beyond)
        self.echo += smooth_step(beyond / 2.5) * (draw(1, 4) * fibres - draw(0, 6))
        bone = gaussian((beyond - draw(5, 16)) / 1.5) * smooth_step(self._patch_noise + draw(-1, 1))
        self.echo += draw(3, 14) * bone
        self.attenuation += draw(0, 1.5) * bone

        # Fat wraps the front and sides of the gland, thins towards its ends and holds veins.
        thickness = draw(2.5, 10, 5) * np.exp(0.3 * self._coarse_noise)
        fat = gaussian(np.maximum(distance, 0) / thickness - 0.3) * (0.15 + 0.85 * self._visibility)
        fat *= 1 - draw(0.2, 1, 0.4) * smooth_step(-2.5 * anterior - 0.6)
        fat *= 1 - draw(0, 0.6, 0) * smooth_step(3 * anterior - 1.8)
        self.echo += fat * (draw(3.5, 11, 8.5) + draw(1, 3.5, 1.5) * self._patch_noise)
        veins = gaussian((distance - draw(3, 7)) / 3) * smooth_step(
            3 * (self._blob_noise + 0.5 * self._fine_noise - draw(0.7, 2))
        )
        self.echo -= draw(3, 13) * veins
        if draw.draw_bernoulli(0.4):  # A sheet of fascia over a dark layer makes a second, larger capsule.
            beyond = distance - draw(5, 13) - 2 * self._coarse_noise
            layers = draw(3, 9) * gaussian(beyond / 1.3) - draw(0, 7) * gaussian(beyond / 2.2 + 1.3)
            self.echo += layers * smooth_step(2 * anterior + self._patch_noise + 0.5)
        bundles = self._compute_ellipsoid_level(
            (0.2, draw(-0.9, -0.5), draw(0.8, 1.1)), (1.3, 0.25, 0.2), is_bilateral=True
        )
        self.echo -= gaussian(bundles) * (draw(0, 7) + 2 * self._fine_noise)

    def _paint_pelvic_floor(self) -> None:
        """Below the apex the dark sphincter, easily taken for more gland, runs on between the levator muscles."""
        draw, (superior, anterior, _, _) = self._draw, self._body
        sling = self._lateral - draw(0.95, 1.3) - draw(0.2, 0.4) * superior + 0.05 * self._patch_noise
        muscle = (
            gaussian(sling / draw(0.12, 0.28)) * smooth_step(-2.5 * superior - draw(0, 2.5)) * gaussian(anterior / 1.3)
        )
        self.blend_echo(muscle, draw(-15, -2) + 1.5 * self._fine_noise)
        sphincter = self._compute_ellipsoid_level((-1.4, draw(-0.2, 0.3), 0), (0.9, draw(0.35, 0.6), draw(0.22, 0.42)))
        self.blend_echo(smooth_step(5 - 5 * sphincter + 0.5 * self._blob_noise), draw(-8, 0) + self._fine_noise)

    def _paint_seminal_vesicles(self) -> None:
        draw = self._draw
        centre = draw(1.1, 1.5), draw(-0.75, -0.35), draw(0.4, 0.65)
        if draw.draw_bernoulli(
            0.3 if self._gland.probe.is_end_fire else 0.49
        ):  # With the ducts, they may lie tucked between the base and the rectum.
            centre = draw(0.7, 1.2), draw(-1.15, -0.7), draw(0.15, 0.45)
        level = self._compute_ellipsoid_level(
            centre, (draw(0.5, 0.8), draw(0.25, 0.45), draw(0.45, 0.7)), is_bilateral=True
        )
        self.blend_echo(
            smooth_step(7 - 7 * level + 0.7 * self._blob_noise),
            draw(-9, 2) + 1.5 * self._blob_noise + 1.2 * self._fine_noise,
        )

    def _paint_rectum(self, distance: np.ndarray) -> None:
        """The wall's dark muscle thickens where the gland does not press on it, under a bright sheet of fat."""
        draw = self._draw
        thickness = self._gland.rectal_wall_mm * draw(0.4, 0.8) + draw(1, 12, 3) * np.exp(0.3 * self._coarse_noise)
        beyond = smooth_max(self._depth - thickness, draw(1, 2.5) - distance, 2)
        fascia = gaussian((beyond - 0.8) / draw(0.8, 1.8)) * smooth_step(thickness + 3 - self._depth)
        self.echo += draw(0, 10, 4) * fascia
        lining = (
            draw(-12, 0, -3) + self._fine_noise + self._patch_noise + draw(0.5, 2.5) * self._draw_fibres(self._depth)
        )
        lining = lining + draw(3, 9) * draw.draw_bernoulli(0.4)  # In many scans the whole near field is bright.
        self.blend_echo(smooth_step(-beyond / self._edge_mm), lining + draw(2, 9, 3) * gaussian(self._depth / 2.5))

    def _paint_bladder(self, distance: np.ndarray) -> None:
        draw, half_axes = self._draw, self._gland.half_axes
        radii = draw(16, 34), draw(13, 30), draw(24, 46)
        sizes = [radius / half for radius, half in zip(radii, half_axes, strict=True)]
        centre = draw(0.5, 0.9) + 0.65 * sizes[0], draw(0.1, 0.6) + 0.5 * sizes[1], draw(-0.25, 0.25)
        if lobe := self._gland.median_lobe:
            centre = centre[0], lobe.centre[1] + draw(0, 0.45) * sizes[1], centre[2]
        wall = draw(2, 8) * (1 - draw(0.75, 1) * self._lobe_weight if lobe else 1)
        level_distance = (self._compute_ellipsoid_level(centre, tuple(sizes)) - 1) * min(
            radii
        ) + 1.2 * self._coarse_noise
        level_distance = smooth_max(smooth_max(level_distance, wall - distance, 4), 13 - self._depth, 6)
        if draw.draw_bernoulli(0.2):  # A nearly empty bladder is a thin crescent over the gland.
            level_distance = smooth_max(level_distance, self._body.signed_distance - wall - draw(3, 9), 3)
        self.blend_echo(
            0.8 * smooth_step((wall - level_distance) / 1.2), draw(-6, 5) + self._fine_noise + 1.5 * self._patch_noise
        )
        neck = self._compute_ellipsoid_level(
            (draw(0.9, 1.3), draw(0.2, 0.7), 0), (draw(0.4, 0.7), draw(0.3, 0.6), draw(0.25, 0.5))
        )
        self.blend_echo(
            smooth_step(5 - 5 * neck + 0.5 * self._blob_noise) * draw.draw_bernoulli(0.5),
            draw(-10, -1) + self._fine_noise,
        )
        urine = smooth_step(-level_distance / draw(0.7, 2))
        self.blend_echo(urine, draw(-28, -11) + self._coarse_noise)
        self.urine = urine
        self.texture_std *= 1 - 0.8 * urine
        self.attenuation -= draw(0, 0.25) * urine

    def _paint_pubic_bone(self, distance: np.ndarray) -> None:
        draw, half_axes = self._draw, self._gland.half_axes
        centre = draw(-1.4, -0.5), 1 + draw(16, 28) / half_axes[1], 0
        level = self._compute_ellipsoid_level(
            centre, (20 / half_axes[0], 11 / half_axes[1], draw(20, 40) / half_axes[2])
        )
        visibility = smooth_step(distance - 4)
        self.echo += draw(3, 12) * gaussian((level - 1.05) * 8) * visibility
        self.attenuation += draw(0.5, 3) * smooth_step(10 - 10 * level) * visibility

    def _paint_gland(self) -> None:
        """The gland, and its capsule: a mirror where the beam meets it squarely and a shadow where it grazes."""
        draw, grid, distance = self._draw, self.grid, self._apparent_distance
        inside = smooth_step(
            -distance / (self._edge_mm + draw(0, 0.7, 0.1) + draw(2, 7, 2) * (1 - self._visibility) ** 2)
        )
        self.attenuation *= 1 - inside
        self.texture_std *= 1 - draw(0.3, 0.8, 0.6) * inside
        self.blend_echo(inside, self._compute_gland_echo(inside))
        visibility = smooth_step(draw(-0.6, 1.2, 1) - self._patch_noise) * self._visibility**2
        self.echo -= draw(0, 5, 3) * gaussian((distance + 0.9) / draw(0.8, 2)) * visibility

        slopes = np.gradient(distance, *grid.spacing)
        rise = slopes[1] * grid.y + slopes[2] * grid.x + self._gland.probe.is_end_fire * slopes[0] * grid.z
        facing = np.minimum(np.square(rise / (self._depth + self._gland.probe.radius + 0.1)), 1)
        sheet = gaussian((distance - 0.7) / max(draw(0.6, 1.2), self._edge_mm))
        self.echo += draw(0, 8, 4) * sheet * facing * visibility * smooth_step(self._depth / 4 - draw(0, 3))
        # Denonvilliers' fascia parts the gland from the vesicles and the rectum, even where the capsule is faint.
        behind = (
            smooth_step(-4 * self._body.anterior - 1)
            * smooth_step(self._depth - 4)
            * smooth_step(self._patch_noise + 1)
        )
        self.echo += (
            draw(-1, 11, 2)
            * (1 - 0.6 * self._gland.probe.is_end_fire)
            * gaussian((distance - 1) / draw(0.9, 1.8))
            * behind
        )
        self.attenuation += draw(0, 0.4, 0.12) * sheet * gaussian(facing * 5)

    def _compute_gland_echo(self, inside: np.ndarray) -> np.ndarray:
        draw, (superior, anterior, left, distance) = self._draw, self._body
        size = draw(0.45, 0.65) + 0.3 * self._gland.enlargement
        level = self._compute_ellipsoid_level(
            (0.15, 0.85 - size, 0.4 * size), (size * 1.15, size * 1.05, size * 0.65), is_bilateral=True
        )
        level += 0.06 * self._patch_noise
        transition = smooth_step(9 - 9 * level)
        echo = (
            draw(-1.5, 2.5)
            + draw(0.3, 1.7, 0.6) * self._patch_noise
            + draw(-1.5, 1.5) * self._coarse_noise
            + draw(0.4, 1.2) * self._fine_noise
        )
        echo += draw(-2, 2) * superior
        echo -= draw(-1, 5) * smooth_step(-3 * superior - 1.8) + draw(-1, 3) * smooth_step(3 * self._lateral - 2)
        nodules = draw.draw_noise(draw(4, 9)).evaluate(self.grid)
        mottle = (
            draw(0.3, 2.2) * np.tanh(2 * nodules)
            - draw(0, 2.5) * gaussian(nodules * 3)
            + draw(0.3, 1.5) * self._blob_noise
        )
        echo += transition * (draw(-5, 1.5, -2) + mottle + draw(0, 1.2) * self._fine_noise)
        echo += draw(0.3, 1.6) * self._draw_fibres(level * size * 18)
        echo += draw(-5, 4) * gaussian((level - 1) * 10) * smooth_step(self._gap_noise + 0.5)
        echo -= draw(0, 8) * draw.draw_bernoulli(0.35) * smooth_step(3 * (self._coarse_noise - 1.2))  # A tumour.

        stroma = gaussian(left / draw(0.2, 0.55)) * smooth_step(4 * (anterior - draw(0.35, 0.8)))
        echo -= draw(0, 8, 4) * stroma
        # The urethra bends forwards between the middle of the gland and the bladder's neck.
        course = anterior - draw(-0.15, 0.2) - draw(0.1, 0.5) * np.maximum(superior, 0) ** 2
        sideways = (left + 0.04 * self._patch_noise) * self._gland.half_axes[2]
        urethra = np.hypot(course * self._gland.half_axes[1] * draw(0.5, 1), sideways)
        radius = draw(1.6, 4.8)
        sleeve = gaussian(urethra / radius) * (0.3 + 0.7 * smooth_step(2 * superior + 0.5))
        echo -= draw(-2, 7, 3) * sleeve
        self.attenuation += draw(0, 4.5, 1.8) / radius * sleeve * inside * np.exp(0.5 * self._fine_noise)
        self.attenuation += draw(0, 0.35, 0.1) * stroma * inside + draw(-0.08, 0.2) * transition * inside
        self.attenuation += (
            draw(0.15, 0.6) * draw.draw_bernoulli(0.25) * inside * smooth_step(3 * anterior + self._gap_noise / 2 + 0.6)
        )
        if draw.draw_bernoulli(0.35):  # A catheter, or bubbles in gel.
            catheter = gaussian(urethra / draw(1.5, 3.5))
            echo += (draw(5, 14) + 3 * self._fine_noise) * catheter
            self.attenuation += draw(0.2, 2) * catheter

        speck_noise = draw.draw_noise(draw(1.1, 1.9)).evaluate(self.grid) + 0.5 * nodules
        seam = np.maximum(gaussian((level - 1) * 5) * smooth_step(-4 * course), sleeve) * smooth_step(-distance - 3)
        echo += (
            draw(3, 9) * draw.draw_bernoulli(0.45) * seam * smooth_step(1.5 * nodules + self._fine_noise - 0.5)
        )  # Microcalcifications.
        calcifications = smooth_step(4 * (speck_noise - draw(1, 3.2))) * seam
        echo += draw(8, 17) * calcifications
        self.attenuation += draw(0, 2.5) * calcifications
        return echo - draw(8, 20) * smooth_step(-4 * (speck_noise + draw(2.2, 4, 3.5))) * transition  # Cysts.
