"""Writing `samples.jsonl`."""

from typing import Any

from niels_gpt.common.console import log
from niels_gpt.config.settings import ChatSettings
from niels_gpt.evaluation.questions import Question, cached_questions
from niels_gpt.runtime.generation import greedy_ids
from niels_gpt.training.callbacks.jsonl_logger import JsonlLogger


class SampleWriter(JsonlLogger):
    """After each validation, the greedy continuation of each of `sample_prompts`."""

    name = "samples"

    def on_validation_end(self, *_: Any) -> None:
        module, step = self.module, self.trainer.global_step
        if not (self.trainer.is_global_zero and self.trainer.state.fn == "fit" and module.val_metrics):
            return
        for number, (ids, prompt, *_rest) in enumerate(self._questions()):
            if (cap := min(module.options.sample_tokens, module.model.config.max_seq_len - len(ids))) < 1:
                continue
            with module.eager():
                answer = greedy_ids(module.model, ids, cap, module.stop_id, module.precision.profile)
            text = module.datamodule.tokenizer.decode(answer)
            self.append({"step": step, "prompt": prompt, "text": text})
            if number == 0 and step:
                log(f"  {prompt[:100]!r} -> {text[:100]!r}")

    def _questions(self) -> list[Question]:
        """A user's own chats are tried with held-out ones of theirs, unless they name prompts."""
        data, prompts = self.module.datamodule, self.module.options.sample_prompts
        own = {name: part for name, part in data.data.val.items() if data.data.listed[name].path}
        if own and isinstance(self.module.options, ChatSettings) and prompts == ChatSettings().sample_prompts:
            return cached_questions(own, data.tokenizer, len(prompts))
        return [Question(self.module.prompt_ids(prompt), prompt) for prompt in prompts]
