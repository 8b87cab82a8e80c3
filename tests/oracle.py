"""GRPO from its equations, in NumPy float64 with plain loops. It shares no code with the product."""

import math

import numpy as np


def _rms(x, gain, eps):
    return gain * x / math.sqrt(sum(x * x) / len(x) + eps)


def _linear(w, name, x):
    return w[f"{name}.weight"] @ x + w.get(f"{name}.bias", 0.0)


def _frequency(j, c):
    f, s = c["rope_theta"] ** (-2 * j / c["head_dim"]), c["rope_scaling"]
    if not s:
        return f
    if s["rope_type"] == "linear":
        return f / s["factor"]
    wavelength, context = 2 * math.pi / f, s["original_max_position_embeddings"]
    if wavelength < context / s["high_freq_factor"]:
        return f
    if wavelength > context / s["low_freq_factor"]:
        return f / s["factor"]
    mix = (context / wavelength - s["low_freq_factor"]) / (s["high_freq_factor"] - s["low_freq_factor"])
    return mix * f + (1 - mix) * f / s["factor"]


def _heads(w, name, x, position, c):
    """Query or key heads, rotated as complex numbers."""
    half, heads = c["head_dim"] // 2, []
    for head in _linear(w, f"{name}_proj", x).reshape(-1, 2 * half):
        head = _rms(head, w[f"{name}_norm.weight"], c["rms_norm_eps"]) if c["qk_norm"] else head
        turned = [
            complex(head[j], head[j + half]) * np.exp(1j * position * _frequency(j, c)) for j in range(half)
        ]
        heads.append(np.array([z.real for z in turned] + [z.imag for z in turned]))
    return heads


def log_softmax(z):
    return z - max(z) - math.log(sum(np.exp(z - max(z))))


def logits(w, c, ids):
    """`w` maps names to arrays, and `c` holds the model's sizes. One row of logits for each token."""
    xs, eps = [w["embed_tokens.weight"][token] for token in ids], c["rms_norm_eps"]
    for layer in (f"layers.{n}" for n in range(c["num_hidden_layers"])):
        keys, values = [], []
        for t, x in enumerate(xs):
            y = _rms(x, w[f"{layer}.input_layernorm.weight"], eps)
            keys.append(_heads(w, f"{layer}.self_attn.k", y, t, c))
            values.append(_linear(w, f"{layer}.self_attn.v_proj", y).reshape(-1, c["head_dim"]))
            mixed = []
            for h, query in enumerate(_heads(w, f"{layer}.self_attn.q", y, t, c)):
                shared = h // (c["num_attention_heads"] // c["num_key_value_heads"])
                scores = np.array([query @ key[shared] / math.sqrt(len(query)) for key in keys])
                shares = np.exp(log_softmax(scores))
                mixed.extend(sum(p * value[shared] for p, value in zip(shares, values, strict=True)))
            x = x + _linear(w, f"{layer}.self_attn.o_proj", np.array(mixed))
            y = _rms(x, w[f"{layer}.post_attention_layernorm.weight"], eps)
            gate, up = _linear(w, f"{layer}.mlp.gate_proj", y), _linear(w, f"{layer}.mlp.up_proj", y)
            xs[t] = x + _linear(w, f"{layer}.mlp.down_proj", gate / (1 + np.exp(-gate)) * up)
    head = w.get("lm_head.weight", w["embed_tokens.weight"])
    return np.array([head @ _rms(x, w["norm.weight"], eps) for x in xs])


def logps(w, c, prompt, completion, temperature=1.0):
    rows = logits(w, c, prompt + completion)
    return [log_softmax(rows[len(prompt) - 1 + t] / temperature)[token] for t, token in enumerate(completion)]


def _std(values):
    mean = sum(values) / len(values)
    return math.sqrt(sum((x - mean) ** 2 for x in values) / (len(values) - 1)) if len(values) > 1 else 0.0


def advantages(rewards, groups, scale):
    """None is an unscored reward."""
    result = []
    for reward, group in zip(rewards, groups, strict=True):
        if reward is None:
            result.append(0.0)
            continue
        peers = [r for r, g in zip(rewards, groups, strict=True) if g == group and r is not None]
        spread = _std(peers if scale == "group" else [r for r in rewards if r is not None])
        result.append((reward - sum(peers) / len(peers)) / (1 if scale == "none" else spread + 1e-4))
    return result


def loss(new, old, ref, A, o, held=None):
    """Log-probs are lists of lists, without padding. `o` holds the options.

    `held` stands for `new` wherever the equations stop the gradient, for finite differences.
    """
    sums, cispo = [], o["loss_type"] == "cispo"
    high = o["epsilon_high"] if o["epsilon_high"] is not None else 5.0 if cispo else o["epsilon"]
    for i, row in enumerate(new):
        total = 0.0
        for t, logp in enumerate(row):
            steps = [x - y for x, y in zip((held or new)[i] if cispo else row, old[i], strict=True)]
            ratio = math.exp(
                steps[t] if o["importance_sampling_level"] == "token" else sum(steps) / len(steps)
            )
            if cispo:
                total -= min(ratio, high) * A[i] * logp
            else:
                clipped = min(max(ratio, 1 - o["epsilon"]), 1 + high)
                total -= min(min(ratio, o["delta"] or math.inf) * A[i], clipped * A[i])
            if o["beta"]:
                odds = math.exp(ref[i][t]) / math.exp(logp)
                correction = math.exp(logp - old[i][t]) if o["use_bias_correction_kl"] else 1.0
                total += o["beta"] * (odds - math.log(odds) - 1) * correction
        sums.append(total)
    lengths = [len(row) for row in new]
    if o["loss_type"] == "grpo":
        return sum(total / max(n, 1) for total, n in zip(sums, lengths, strict=True)) / len(sums)
    if o["loss_type"] == "dr_grpo":
        return sum(sums) / (len(sums) * o["max_completion_length"])
    size = o["per_device_train_batch_size"] if o["loss_type"] == "bnpo" else len(sums)
    starts = range(0, len(sums), size)
    return sum(sum(sums[s : s + size]) / max(1, sum(lengths[s : s + size])) for s in starts) / len(starts)
