from grpo import *
