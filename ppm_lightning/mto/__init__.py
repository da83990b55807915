"""Multi-task optimisation (MTO) methods, as Lightning callbacks."""

from ppm_lightning.mto.base import Learned, MTOMethod
from ppm_lightning.mto.feature_gradients import FeatureGradientMethod
from ppm_lightning.mto.geometry import Geometry
from ppm_lightning.mto.gram import GradientMethod, GramMethod
from ppm_lightning.mto.loss_weights import LossWeightMethod
from ppm_lightning.mto.methods.cagrad import CAGrad
from ppm_lightning.mto.methods.dwa import DWA
from ppm_lightning.mto.methods.ew import EW
from ppm_lightning.mto.methods.famo import FAMO
from ppm_lightning.mto.methods.gls import GLS
from ppm_lightning.mto.methods.graddrop import GradDrop
from ppm_lightning.mto.methods.gradnorm import GradNorm
from ppm_lightning.mto.methods.imtl import IMTL
from ppm_lightning.mto.methods.mgda import MGDA
from ppm_lightning.mto.methods.nash_mtl import NashMTL
from ppm_lightning.mto.methods.pcgrad import PCGrad
from ppm_lightning.mto.methods.rlw import RLW
from ppm_lightning.mto.methods.scalarization import Scalarization
from ppm_lightning.mto.methods.upgrad import UPGrad
from ppm_lightning.mto.methods.uw import UW
from ppm_lightning.mto.methods.uw_o import UWO
from ppm_lightning.mto.methods.uw_so import UWSO
from ppm_lightning.mto.ranks import global_mean

__all__ = [
    "DWA",
    "EW",
    "FAMO",
    "GLS",
    "IMTL",
    "MGDA",
    "RLW",
    "UW",
    "UWO",
    "UWSO",
    "CAGrad",
    "FeatureGradientMethod",
    "Geometry",
    "GradDrop",
    "GradNorm",
    "GradientMethod",
    "GramMethod",
    "Learned",
    "LossWeightMethod",
    "MTOMethod",
    "NashMTL",
    "PCGrad",
    "Scalarization",
    "UPGrad",
    "global_mean",
]
