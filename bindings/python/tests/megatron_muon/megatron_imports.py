"""Import this before Megatron.

Megatron Core 0.21 looks for SOAP under the name that emerging-optimizers gives it after 0.3, and
without it turns off all of that package, the Muon that these tests compare with included.
"""

import importlib
import importlib.util
import sys

if importlib.util.find_spec("emerging_optimizers.legacy_soap") is None:
    soap = importlib.import_module("emerging_optimizers.soap.soap")
    sys.modules["emerging_optimizers.legacy_soap"] = soap
