"""The models, by the config's `model`. Each is one file, in the form that form.py gives."""

from dinexport.training.models.crossing.autoint import AutoInt
from dinexport.training.models.crossing.dcn import Dcn
from dinexport.training.models.crossing.deepfm import DeepFm
from dinexport.training.models.crossing.fgcnn import Fgcnn
from dinexport.training.models.crossing.ftrl import Ftrl
from dinexport.training.models.crossing.pnn import Pnn
from dinexport.training.models.crossing.wide_deep import WideDeep
from dinexport.training.models.crossing.xdeepfm import XDeepFm
from dinexport.training.models.dien import Dien
from dinexport.training.models.din import Din
from dinexport.training.models.dsin import Dsin
from dinexport.training.models.fb_palm import FbPalm
from dinexport.training.models.form import Model
from dinexport.training.models.gla import Gla
from dinexport.training.models.palm import Palm

MODELS: dict[str, type[Model]] = {
    "din": Din,
    "palm": Palm,
    "fb-palm": FbPalm,
    "gla": Gla,
    "ftrl": Ftrl,
    "wide-deep": WideDeep,
    "deepfm": DeepFm,
    "dcn": Dcn,
    "xdeepfm": XDeepFm,
    "pnn": Pnn,
    "autoint": AutoInt,
    "fgcnn": Fgcnn,
    "dien": Dien,
    "dsin": Dsin,
}
