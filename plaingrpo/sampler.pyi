from collate import Completion as Completion
from sampler import *
