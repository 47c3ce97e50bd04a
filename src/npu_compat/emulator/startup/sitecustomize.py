"""Starts ../guest in each Python of an emulated session. Any version of Python 3 may come to read this file."""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
_places = [os.path.abspath(entry) for entry in sys.path]
# The file that this one hides can only be further along. An earlier one may be what is running this.
_later = [place for place in _places[_places.index(_here) :] if place != _here] if _here in _places else []
# This folder leaves the path, so that the hidden file cannot chain back to this one.
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]

# These modules are loaded before any code runs, unlike importlib.util, which takes milliseconds.
_imports, _files = sys.modules["_frozen_importlib"], sys.modules["_frozen_importlib_external"]

# The guest is loaded under a name of its own, since importing npu_compat would switch the layer on.
if sys.version_info >= (3, 10) and "npu_compat_emulator" not in sys.modules:
    _guest = os.path.join(os.path.dirname(_here), "guest", "__init__.py")
    _spec = _files.spec_from_file_location("npu_compat_emulator", _guest)
    _module = sys.modules[_spec.name] = _imports.module_from_spec(_spec)
    _spec.loader.exec_module(_module)
    _module.start()

_spec = _files.PathFinder.find_spec("sitecustomize", _later)
if _spec is not None and _spec.origin is not None:
    _module = sys.modules["sitecustomize"] = _imports.module_from_spec(_spec)
    _spec.loader.exec_module(_module)
