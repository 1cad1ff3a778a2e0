"""Organs that could be mistaken for a prostate: a full bladder and a kidney, in unstructured soft tissue."""

import numpy as np

from spaem.phantoms.ultrasound.gland import BodyCoordinates, Gland
from spaem.phantoms.ultrasound.sampling import Grid, ParameterSampler, gaussian, smooth_step
from spaem.phantoms.ultrasound.scanner import Medium


class _EncapsulatedOrgan(Medium):
    """Soft tissue with an echogenic wall around `body.signed_distance` = 0. A subclass fills the interior."""

    def __init__(self, draw: ParameterSampler, grid: Grid, body: BodyCoordinates) -> None:
        super().__init__(grid)
        distance, heterogeneity = body.signed_distance, draw(0, 1)
        self._interior = smooth_step(-distance / draw(0.4, 1.5))
        self._texture = heterogeneity * draw.draw_noise(draw(3, 7)).evaluate(grid)
        self.echo += draw(0, 6) + 3 * heterogeneity * draw.draw_noise(14).evaluate(grid) + 2 * self._texture
        self.texture_std += draw(0, 2.5)
        self.echo += draw(0, 9) * gaussian((distance - 0.8) / draw(0.7, 2.5))


class Bladder(_EncapsulatedOrgan):
    """Anechoic urine, with acoustic enhancement behind it."""

    def __init__(self, draw: ParameterSampler, shape: Gland, grid: Grid, body: BodyCoordinates) -> None:
        super().__init__(draw, grid, body)
        self.urine = self._interior
        self.blend_echo(self.urine, draw(-38, -20) + self._texture)
        self.texture_std *= 1 - 0.9 * self.urine
        self.attenuation -= draw(0.02, 0.25) * self.urine


class Kidney(_EncapsulatedOrgan):
    """Hypoechoic cortex and darker pyramids around an echogenic sinus."""

    def __init__(self, draw: ParameterSampler, shape: Gland, grid: Grid, body: BodyCoordinates) -> None:
        super().__init__(draw, grid, body)
        hilum_offset = draw(0, 0.3) * draw.draw_bernoulli(0.5)
        radius = np.sqrt(
            (body.superior / draw(0.45, 0.75)) ** 2
            + (body.anterior / draw(0.35, 0.6)) ** 2
            + ((body.left - hilum_offset) / draw(0.38, 0.65)) ** 2
        )
        radius += 0.15 * self._texture
        pyramids = gaussian((radius - 1.35) * 4) * smooth_step(3 * draw.draw_noise(7).evaluate(grid) - 1)
        cortex = draw(-12, -2) + 0.4 * self._texture - draw(2, 9) * draw.draw_bernoulli(0.6) * pyramids
        self.blend_echo(self._interior, cortex)
        self.blend_echo(self._interior * smooth_step((1 - radius) * draw(5, 20)), draw(4, 12) + 2.5 * self._texture)
        self.texture_std *= 1 - 0.6 * self._interior
