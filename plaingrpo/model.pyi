from model import *
from model import _Linear as _Linear
from model import _PackedAttention as _PackedAttention
from model import _rotation as _rotation
