from collate import *
from collate import _micro_batches as _micro_batches
from collate import _share_prompts as _share_prompts
