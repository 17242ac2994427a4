import pytest
import torch
from torch import nn

import reprotrack
from tests.support.loops import PLANTED, STEPS, check_loop, network, state

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def lightning(data):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network(data)

        def training_step(self, x):
            return nn.functional.mse_loss(self.net(x), x)

        def validation_step(self, x):
            self.net(x)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def loader(numbers):
        return torch.utils.data.DataLoader([data(number) for number in numbers], batch_size=None)

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    task, trainer = Task(), lightning.Trainer(accelerator="cpu", max_epochs=1, gradient_clip_val=1, **quiet)
    trainer.fit(task, loader(range(STEPS)), loader([100]))
    return state(task)


def hugging_face(data):
    import transformers

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, dataset=None):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    sizes = {"vocab_size": 50, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    rows = [(data(step, 8) * 10).long() % 50 for step in range(STEPS)]
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(
        "hf", per_device_train_batch_size=1, max_steps=STEPS, use_cpu=True, **quiet
    )
    InOrder(model, arguments, train_dataset=[{"input_ids": ids, "labels": ids} for ids in rows]).train()
    return state(model)


@pytest.mark.parametrize(("loop", "site"), [(lightning, "net.4.weight"), (hugging_face, "transformer.wte.weight")])
def test_a_change_is_found_at_its_step(loop, site):
    assert check_loop(loop)["step"] == PLANTED
    assert site in list(reprotrack.load("default/a").sites(PLANTED).query("phase == 'gradient'").site)
