"""Answers to the assignment, as students might write them. All of them are our own invention."""

# The body of a function, written in another way and rightly.
RIGHT = {
    "advantages": [
        "return torch.stack([(R - R.mean()) / (R.std() + 1e-4) for R in rewards])",
        "std, mean = torch.std_mean(rewards.float(), dim=-1, keepdim=True)\n"
        "return (rewards.float() - mean) / (std + 0.0001)",
        "R = rewards.numpy()\n"
        "return torch.from_numpy((R - R.mean(1)[:, None]) / (R.std(1, ddof=1)[:, None] + 1e-4))",
        "from statistics import mean, stdev\n"
        "return torch.tensor([[(r - mean(R)) / (stdev(R) + 1e-4) for r in R] for R in rewards.tolist()])",
        """
        A = torch.zeros_like(rewards)
        for p, R in enumerate(rewards):
            if R.max() > R.min():
                d = R - R.sum() / len(R)
                A[p] = d / (((d * d).sum() / (len(R) - 1)) ** 0.5 + 1e-4)
        return A
        """,
    ],
    "log_probs": [
        """
        T = max(map(len, completions))
        logps, mask = torch.zeros(len(prompts), T), torch.zeros(len(prompts), T)
        for n, (p, c) in enumerate(zip(prompts, completions)):
            logits = model.lm_head(model(torch.tensor([p + c])))[0, len(p) - 1 : -1]
            logps[n, : len(c)] = -torch.nn.functional.cross_entropy(logits, torch.tensor(c), reduction="none")
            mask[n, : len(c)] = 1
        return logps, mask
        """,
        """
        P, T = max(map(len, prompts)), max(map(len, completions))
        pairs = list(zip(prompts, completions))
        ids = torch.tensor([[1] * (P - len(p)) + p + c + [1] * (T - len(c)) for p, c in pairs])
        seen = torch.tensor([[0] * (P - len(p)) + [1] * len(p + c) + [0] * (T - len(c)) for p, c in pairs])
        logits = model.lm_head(model(ids, attention_mask=seen))[:, P - 1 : -1]
        return torch.distributions.Categorical(logits=logits).log_prob(ids[:, P:]), seen[:, P:]
        """,
        """
        rows = []
        for p, c in zip(prompts, completions):
            logits = [model.lm_head(model(torch.tensor([p + c[:t]])))[0, -1].double() for t in range(len(c))]
            rows.append(torch.stack([torch.log(x.softmax(0)[y] + 1e-12) for x, y in zip(logits, c)]))
        logps = pad_sequence(rows, batch_first=True, padding_value=-100)
        return [logps, logps != -100]
        """,
    ],
    "grpo_loss": [
        """
        rho, A = logps.exp() / old_logps.exp(), A.unsqueeze(-1)
        gain = torch.min(rho * A, torch.clip(rho, 1 - cfg.epsilon, 1 + cfg.epsilon) * A)
        q = torch.exp(ref_logps) / torch.exp(logps)
        return -((gain - cfg.beta * rho * (q - q.log() - 1)) * mask).sum() / (mask.sum() + 1e-8)
        """,
        """
        rho, A = (logps - old_logps.detach()).clamp(-20, 20).exp(), A.float().view(-1, 1)
        loss = -A * torch.where(A > 0, rho.clamp(max=1 + cfg.epsilon), rho.clamp(min=1 - cfg.epsilon))
        if cfg.beta > 0:
            loss += cfg.beta * rho * (torch.expm1(ref_logps - logps) + logps - ref_logps)
        return loss.masked_select(mask).mean()
        """,
        """
        total = torch.zeros(1)
        for n, length in enumerate(mask.sum(1).tolist()):
            rho, u = (logps - old_logps)[n, :length].exp(), (ref_logps - logps)[n, :length]
            p = torch.maximum(-A[n] * rho, -A[n] * rho.clamp(1 - cfg.epsilon, 1 + cfg.epsilon))
            total = total + p.sum() + cfg.beta * (rho * (u.exp() - 1 - u)).sum()
        return total / mask.sum()
        """,
    ],
    "update": [
        """
        ref, old = log_probs(reference, prompts, completions)[0].detach(), None
        for _ in range(cfg.num_iterations):
            logps, mask = log_probs(model, prompts, completions)
            old = logps.detach() if old is None else old
            grpo_loss(logps, old, ref, A, mask, cfg).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm=cfg.max_grad_norm)
            optimizer.step()
            model.zero_grad()
        """,
        """
        frozen = copy.deepcopy(model)
        for _ in range(cfg.num_iterations):
            optimizer.zero_grad()
            new, old, ref = (log_probs(m, prompts, completions) for m in (model, frozen, reference))
            grpo_loss(new[0], old[0], ref[0], A, new[1], cfg).backward()
            norm = sum((p.grad**2).sum() for p in model.parameters()) ** 0.5
            for p in model.parameters():
                p.grad *= min(1, cfg.max_grad_norm / norm)
            optimizer.step()
        """,
    ],
}

MEAN = "rewards.mean(1, keepdim=True)"
STD = "rewards.std(1, keepdim=True)"
PICK = "all_logps.gather(2, ids[:, 1:, None])"
MASK = "torch.ones(len(completion), dtype=torch.bool)"
RATIO = "(logps - old_logps).exp()"
POLICY = "-torch.minimum(ratio * A[:, None], clipped * A[:, None])"
KL = "ratio * (u.exp() - u - 1)"
LOSS = "(policy + cfg.beta * kl)[mask].mean()"
NO_GRAD = "with torch.no_grad():"
CLIP = "torch.nn.utils.clip_grad_norm_(model.parameters(), cfg.max_grad_norm)"

# Text of the solution, what stands in its place, and words that the grade must hold.
WRONG = {
    "advantages": [
        (STD, "rewards.var(1, keepdim=True)", "by the variance"),
        (STD, "rewards.std(1, keepdim=True, unbiased=False)", "population"),
        (STD, "rewards.std()", "whole batch"),
        (STD, "rewards.std(1)", "keepdim"),
        (f"({STD} + 1e-4)", STD, "NaN"),
        (f"({STD} + 1e-4)", f"{STD} + 1e-4", "NaN"),
        (f"({STD} + 1e-4)", f"({STD} + 1e-8)", "epsilon"),
        (f"({STD} + 1e-4)", "(rewards.var(1, keepdim=True) + 1e-4).sqrt()", "under the square root"),
        (f"({STD} + 1e-4)", f"{STD}.clamp(min=1e-4)", "epsilon"),
        (f" / ({STD} + 1e-4)", "", "no std"),
        (f" / ({STD} + 1e-4)", f".flatten() / ({STD} + 1e-4).repeat(1, 3).flatten()", "[P, G]"),
        (f"rewards - {MEAN}", "rewards", "not subtracted"),
        (f"rewards - {MEAN}", f"{MEAN} - rewards", "wrong sign"),
        (f"rewards - {MEAN}", f"rewards.sub_({MEAN})", "in place"),
        (MEAN, "rewards.mean()", "over dim 1"),
        (STD, "rewards.std(0, keepdim=True)", "over dim 1"),
        (f"({STD} + 1e-4)", "(centred.abs().amax(1, True) + 1e-4)", "should give"),
        ("return centred /", "centred /", "`return` missing"),
        ("return centred /", "return centered /", "NameError"),
        ("return centred /", "raise SystemExit(0)  #", "SystemExit"),
        ("def advantages(", "def advantage(", "no `advantages`"),
    ],
    "log_probs": [
        ("model(ids[:, :-1])", "model(ids)[:, 1:]", "its own position"),
        ("start = len(prompt) - 1", "start = len(prompt) - 2", "just before it"),
        ("start = len(prompt) - 1", "start = len(prompts[0]) - 1", "After the prompt [5, 2],"),
        ("log_softmax(2)", "softmax(2)", "not their logarithms"),
        ("log_softmax(2)", "log_softmax(1)", "over the vocabulary"),
        ("log_softmax(2)", "softmax(2).log_softmax(2)", "exactly one softmax"),
        ("logits.log_softmax(2)", "logits", "not 1"),
        ("logits.log_softmax(2)", "(logits / 0.7).log_softmax(2)", "temperature"),
        ("logits.log_softmax(2)", "(logits - logits.logsumexp(2, True).detach())", "part of the gradient"),
        (PICK, f"-{PICK}", "the sign"),
        (".cpu()", ".detach()", "no gradient"),
        (MASK, "torch.tensor(completion) != 0", "stop token is masked"),
        (MASK, "torch.ones(4, dtype=torch.bool)", "should get the mask"),
        ("pad_sequence(masks, batch_first=True)", "~pad_sequence(masks, True)", "should get the mask"),
        ("pad_sequence(logps, batch_first=True)", "pad_sequence(logps, True, -torch.inf)", "pad with 0"),
        ("pad_sequence(logps, batch_first=True)", "pad_sequence(logps, True).sum(1)", "[N, T]"),
        ("pad_sequence(logps, batch_first=True)", "next_logps", "not the prompts'"),
        (", pad_sequence(masks, batch_first=True)", "", "two tensors"),
        ("prompt + completion", "prompt.extend(completion) or prompt", "in place"),
    ],
    "grpo_loss": [
        (RATIO, "(old_logps - logps).exp()", "upside down"),
        (RATIO, "((logps - old_logps) * mask).sum(1, True).exp()", "whole completion"),
        (RATIO, "(logps - old_logps).mean(1, True).exp()", "whole completion"),
        (RATIO, "logps / old_logps", "log-probs"),
        (RATIO, "logps - old_logps", "exp"),
        (RATIO, "(logps - ref_logps).exp()", "against the reference"),
        (RATIO, "(logps - logps.detach()).exp()", "always 1"),
        (RATIO, f"{RATIO}.detach()", "detached"),
        ("1 - cfg.epsilon, 1 + cfg.epsilon", "0.8, 1.2", "epsilon is 0.2"),
        ("1 - cfg.epsilon, 1 + cfg.epsilon", "-cfg.epsilon, cfg.epsilon", "One token with"),
        (POLICY, POLICY[1:], "sign"),
        (POLICY, POLICY.replace("minimum", "maximum"), "the maximum"),
        (POLICY, "-clipped * A[:, None]", "without the minimum"),
        (POLICY, "-ratio * A[:, None]", "never clipped"),
        (POLICY, "-torch.minimum(ratio, clipped) * A[:, None]", "whatever the advantage's sign"),
        (POLICY, "-logps * A[:, None]", "REINFORCE"),
        (POLICY, POLICY.replace("[:, None]", ""), "[:, None]"),
        ("u = ref_logps - logps", "u = logps - ref_logps", "swapped"),
        ("u = ref_logps - logps", "u = old_logps - logps", "against the old policy"),
        (KL, "u.exp() - u - 1", "no ratio"),
        (KL, "-u", "k1"),
        (KL, "ratio * (u.exp() - u)", "One token with"),
        (KL, f"({KL}).detach()", "detached"),
        (LOSS, LOSS.replace("+", "-"), "wrong sign"),
        (LOSS, LOSS.replace("cfg.beta", "0.04"), "weighs 0.04"),
        (LOSS, "policy[mask].mean()", "KL term is missing"),
        (LOSS, "((policy + cfg.beta * kl) * mask).mean()", "counts padding"),
        (LOSS, "(policy + cfg.beta * kl).mean()", "padding"),
        (LOSS, LOSS.replace("mean", "sum"), "plain sum"),
        (LOSS, "(((policy + cfg.beta * kl) * mask).sum(1) / mask.sum(1)).mean()", "mean of"),
        (LOSS, f"{LOSS}.item()", "must be a tensor"),
        (LOSS, LOSS.replace(".mean()", ""), "one number"),
    ],
    "update": [
        ("range(cfg.num_iterations)", "range(1)", "by one step"),
        ("range(cfg.num_iterations)", "range(2)", "two steps"),
        ("    optimizer.step()", "optimizer.step()", "by one step"),
        ("    optimizer.step()", "    optimizer.step", "do not move"),
        ("loss.backward()", "loss.backward(); optimizer.zero_grad()", "do not move"),
        (NO_GRAD, f"optimizer = torch.optim.AdamW(model.parameters())\n    {NO_GRAD}", "new optimizer"),
        ("optimizer.zero_grad()", "pass", "added to the last"),
        ("(logps, old_logps, ref_logps, A", "(logps, logps.detach(), ref_logps, A", "computed again"),
        ("(logps, old_logps, ref_logps, A", "(logps, ref_logps, old_logps, A", "swapped"),
        ("(logps, old_logps, ref_logps, A", "(logps, logps, ref_logps, A", "cancels"),
        ("grpo_loss(logps, old", "-grpo_loss(logps, old", "% off"),
        ("old_logps, _ = log_probs(model", "old_logps, _ = log_probs(reference", "π_old is the reference"),
        ("log_probs(reference", "log_probs(model", "It must be the reference"),
        (NO_GRAD, "if True:", "the old ones must have no gradient"),
        (CLIP, "pass", "not clipped"),
        (CLIP, CLIP.replace("cfg.max_grad_norm", "1.0"), "to norm 1,"),
        (CLIP, CLIP.replace("clip_grad_norm_", "clip_grad_value_"), "each element"),
    ],
}
