from .backend import BackendSuite as BackendSuite
from .layout import LayoutSuite as LayoutSuite
from .models import tiny_checkpoint as tiny_checkpoint
from .models import tiny_model as tiny_model
from .quantizer import QuantizerSuite as QuantizerSuite
from .source import SourceSuite as SourceSuite
from .strategy import StrategySuite as StrategySuite
