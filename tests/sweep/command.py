"""The set-up that the sweeps over all model types share."""

import argparse
import os
import warnings


def start(module, description):
    """Parse the command line, and then import and silence torch and transformers."""
    parser = argparse.ArgumentParser(prog=f"python -m {module}", description=description)
    parser.add_argument("types", nargs="*", help="model types, such as llama; by default, all")
    asked = parser.parse_args().types

    # Some default configs fetch a backbone's config, and the Hub client reads this on import.
    os.environ.update(HF_HUB_OFFLINE="1", TQDM_DISABLE="1")
    import torch
    import transformers

    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    return parser, asked, f"torch {torch.__version__}, transformers {transformers.__version__}"
