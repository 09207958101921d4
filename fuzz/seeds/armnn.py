"""The one-layer networks of Corten's tests, in both layouts."""

from seeding import keep  # isort: skip

from armnn_files import serialize
from test_armnn_layers import CASES

keep(serialize(case, is_old=is_old) for case in CASES for is_old in (False, True))
