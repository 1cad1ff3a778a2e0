"""The probability of abnormal tissue, from a second network that reads the head network's input and output.

The head network has to label a tumour or cavity as some normal structure. The result is a cortex that is too thick,
a ventricle of the wrong shape, or an intensity that does not fit its label, and this network detects that.
"""

import numpy as np

from spaem.core.activation import sigmoid
from spaem.core.blas import single_threaded_blas
from spaem.core.image import Image
from spaem.networks.head.anatomy import Anatomy
from spaem.networks.head.architecture import ABNORMALITY_ARCHITECTURE, compress_intensity
from spaem.networks.head.network import load_abnormality_network
from spaem.networks.head.structures import NUCLEI, STRUCTURE_INDEX

_STRUCTURE_GROUPS = (
    ("CSF", "Third ventricle", "Fourth ventricle"),
    ("Lateral ventricle",),
    ("Cortex",),
    ("Cerebellar cortex",),
    NUCLEI,
    ("White matter", "Cerebellar white matter", "Ventral diencephalon", "Brainstem"),
    ("Lesion",),
)
_RESIDUAL_CHANNEL, _WHITE_MATTER_CHANNELS = 2, slice(9, 11)
_ISOINTENSE_RESIDUALS = (-0.8, -0.5, 0.9, 1.2)
"""Between the inner two residuals a voxel looks like white matter, and beyond the outer two not."""
_WHITE_LEVEL_TOLERANCES, _MAX_MATCH_WEIGHT = (0.05, 0.09), 0.3
"""Within about 10% to 18% of the white matter's intensity, a voxel of any predicted structure is less suspect."""
_GROUP_MATRIX = np.array([np.isin(list(STRUCTURE_INDEX), names) for names in _STRUCTURE_GROUPS], np.float32)


@single_threaded_blas()
def predict_abnormality(anatomy: Anatomy) -> Image:
    """Return the probability of tumour, infarct, cavity or signal void, in 4 mm voxels that cover `anatomy.grid`."""
    features = compute_features(anatomy)
    shape = features.shape[1:]
    paddings = [(1, 1 + -size % stride) for size, stride in zip(shape, ABNORMALITY_ARCHITECTURE.stride, strict=True)]
    logits = load_abnormality_network().predict_logits(np.pad(features, [(0, 0), *paddings]))[0]
    affine = anatomy.grid.affine * [2, 2, 2, 1]
    affine[:3, 3] = anatomy.grid.to_ras((0.5, 0.5, 0.5))
    # The network also marks large regions of uniform white matter, which isointense tumours resemble in training.
    is_isointense = np.interp(features[_RESIDUAL_CHANNEL], _ISOINTENSE_RESIDUALS, (0, 1, 1, 0))
    white = features[_WHITE_MATTER_CHANNELS].sum(axis=0) / 2
    white_level = (features[0] * white**4).sum() / ((white**4).sum() + 1e-6)
    matches_white = np.interp(np.abs(features[0] - white_level), _WHITE_LEVEL_TOLERANCES, (_MAX_MATCH_WEIGHT, 0))
    normal_white_matter = np.maximum(white * is_isointense, matches_white)
    return Image(sigmoid(logits[tuple(map(slice, shape))]) * (1 - normal_white_matter), affine)


def compute_features(anatomy: Anatomy) -> np.ndarray:
    """Return the network's (channels, k, j, i) input in 4 mm voxels. Every channel is zero in air."""
    intensity = compress_intensity(np.maximum(anatomy.grid.array, 0)) + 3
    tissues = anatomy.tissue_probabilities.reshape(3, -1)
    weights = np.square(tissues[:, ::7])
    levels = weights @ intensity.ravel()[::7] / (weights.sum(axis=1) + 1)
    residuals = intensity * (1 - anatomy.probabilities[0]) - (levels @ tissues).reshape(intensity.shape)
    mean, mean_square = downsample_by_two(intensity), downsample_by_two(np.square(intensity))
    scalars = (
        mean / 3,
        2 * np.sqrt(np.maximum(mean_square - np.square(mean), 0)),
        # With this sign, a lesion's residual is negative in T1, T2 and FLAIR alike.
        downsample_by_two(residuals) * (2 if levels[2] > levels[1] else -2),
        2 * downsample_by_two(1 - anatomy.most_probable[1]),
    )
    groups = downsample_by_two(np.tensordot(_GROUP_MATRIX, anatomy.probabilities, 1))
    return np.concatenate([scalars, 2 * groups], dtype=np.float32)


def downsample_by_two(array: np.ndarray) -> np.ndarray:
    """Return the means of 2×2×2 blocks of the last three axes. An odd axis loses its last element."""
    k, j, i = (size // 2 * 2 for size in array.shape[-3:])
    array = array[..., 0:k:2, :, :] + array[..., 1:k:2, :, :]
    array = array[..., 0:j:2, :] + array[..., 1:j:2, :]
    return (array[..., 0:i:2] + array[..., 1:i:2]) / 8
