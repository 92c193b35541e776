"""Lets torchvision import beside a CPU build of torch, for which it has no compiled operators."""

import sys
from types import ModuleType

_UNUSED = "torchvision._meta_registrations"
sys.modules[_UNUSED] = ModuleType(_UNUSED)
