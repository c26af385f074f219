"""Load any model checkpoint at any precision, in one pass with bounded memory.

``__init__.pyi`` lists the public names. Each is imported on first use, so that importing this
package does not import torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__version__ = "0.1.0"
