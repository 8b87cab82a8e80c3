from sampler import *
from sampler import _uniforms as _uniforms
