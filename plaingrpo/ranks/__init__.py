"""Several processes under torchrun.

ranks.py      who does which work, and what they send each other
contact.py    joining, waiting, and finding out which rank has failed
sharding.py   --fsdp
gpu_flags.py  PyTorch's settings for a GPU, for the span of a run
"""
