"""The reward and the environment of a golden run."""


def recall(prompts, completions, **_):
    """The share of the prompt's digits that the last answer holds."""
    rewards = []
    for prompt, completion in zip(prompts, completions):
        answer = completion if isinstance(completion, str) else completion[-1]["content"]
        digits = set(prompt) - {"="}
        rewards.append(len(digits & set(answer)) / len(digits))
    return rewards


def remind(row, conversation):
    """Ends the episode if the answer holds every digit of the prompt, and else names those it lacks."""
    missing = set(row["prompt"]) - {"="} - set(conversation[-1]["content"])
    return "".join(sorted(missing)) or None
