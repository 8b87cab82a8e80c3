from grpo import *
from grpo import _accumulate as _accumulate
from grpo import _forward as _forward
from grpo import _generation_batch as _generation_batch
from grpo import _learning_rate as _learning_rate
from grpo import _loss as _loss
from grpo import _optimizer as _optimizer
from grpo import _update as _update
