"""Faults that are planted in TRL, each by a subclass."""

import copy

import torch
from trl import GRPOTrainer


class TrainModeAfterGenerate(GRPOTrainer):
    def _generate(self, *a, **k):
        out = super()._generate(*a, **k)
        self.model.train()
        return out


class Packed(GRPOTrainer):
    """All rows in one pack. position_ids restart; `leak` adds the all-ones attention_mask."""

    leak = False

    def _get_per_token_logps_and_entropies(self, model, ids, mask, keep, *a, **k):
        live = mask.bool()
        flat, pos = ids[live][None], (mask.cumsum(1) - 1)[live][None]
        extra = {"attention_mask": torch.ones_like(flat)} if self.leak else {}
        lp = (
            model(input_ids=flat, position_ids=pos, use_cache=False, **extra).logits[0] / self.temperature
        ).log_softmax(-1)
        token = torch.cat([lp.new_zeros(1), lp[:-1].gather(1, flat[0, 1:, None])[:, 0]])
        full = lp.new_zeros(ids.shape).masked_scatter(live, token)
        return full[:, -keep:], torch.zeros_like(full[:, -keep:]), None


class PackedLeak(Packed):
    leak = True


class MicroBatchDivisor(GRPOTrainer):
    def _compute_loss(self, model, inputs):
        local = inputs["completion_mask"].sum() * self.args.steps_per_generation
        return super()._compute_loss(model, inputs | {"num_items_in_batch": local})


class NoAccumulationDivisor(GRPOTrainer):
    def _compute_loss(self, model, inputs):
        return super()._compute_loss(model, inputs) * self.current_gradient_accumulation_steps


class DummyRows(GRPOTrainer):
    """Pads a micro-batch to a multiple of 8 rows. The copies have advantage 0, but their tokens count."""

    def _compute_loss(self, model, inputs):
        n = len(inputs["advantages"])
        extra = -n % 8
        if extra:
            inputs = {
                k: torch.cat([v, v[:1].expand(extra, *v.shape[1:])])
                if torch.is_tensor(v) and v.dim() and len(v) == n
                else v
                for k, v in inputs.items()
            }
            inputs["advantages"][n:] = 0
            inputs["num_items_in_batch"] = inputs["num_items_in_batch"] + inputs["completion_mask"][n:].sum()
        return super()._compute_loss(model, inputs)


class StaleSampler(GRPOTrainer):
    """The sampler keeps the weights of step 0."""

    def _generate_single_turn(self, *a, **k):
        self.frozen = getattr(self, "frozen", None) or copy.deepcopy(self.model.state_dict())
        live = copy.deepcopy(self.model.state_dict())
        self.model.load_state_dict(self.frozen)
        try:
            return super()._generate_single_turn(*a, **k)
        finally:
            self.model.load_state_dict(live)


class NoTemperature(GRPOTrainer):
    def __init__(self, model, reward, args, *a, **k):
        t, args.temperature = args.temperature, 1.0
        super().__init__(model, reward, args, *a, **k)
        self.generation_config.temperature = self.generation_kwargs["temperature"] = t


class PromptMaskByValue(GRPOTrainer):
    def _get_per_token_logps_and_entropies(self, model, ids, mask, keep, *a, **k):
        mask = mask.clone()
        mask[:, :-keep] = ids[:, :-keep] != self._tokenizer.pad_token_id
        return super()._get_per_token_logps_and_entropies(model, ids, mask, keep, *a, **k)


class AttendsLeftPadding(GRPOTrainer):
    def _get_per_token_logps_and_entropies(self, model, ids, mask, keep, *a, **k):
        mask = mask.clone()
        mask[:, :-keep] = 1
        return super()._get_per_token_logps_and_entropies(model, ids, mask, keep, *a, **k)


class DropsEos(GRPOTrainer):
    def _generate_and_score_completions(self, inputs):
        out = super()._generate_and_score_completions(inputs)
        out["completion_mask"] = out["completion_mask"] * (
            out["completion_ids"] != self._tokenizer.pad_token_id
        )
        out["num_items_in_batch"] = out["completion_mask"].sum()
        return out


class NoneIsZero(GRPOTrainer):
    def _calculate_rewards(self, *a, **k):
        return super()._calculate_rewards(*a, **k).nan_to_num(0.0)


class ResumeLosesAdam(GRPOTrainer):
    def _load_optimizer_and_scheduler(self, checkpoint):
        super()._load_optimizer_and_scheduler(checkpoint)
        self.optimizer.state.clear()
