from sampler import *
