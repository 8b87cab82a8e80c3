"""The scorecard: another trainer runs unchanged, with its own sampler, and the reference follows it.

scenarios.py makes the jobs, and watching.py records what the trainer does with one. gradient.py turns each
update into a trace, which objective.py holds to the catalogue. sampling.py tests the sampler.
following.py joins these for one scenario. Start reading at card.py.
"""
