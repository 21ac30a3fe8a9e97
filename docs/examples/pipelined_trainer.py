"""A transformers `Trainer` whose training step is a pipeline's: python pipelined_trainer.py FOLDER"""

import sys

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import aiorpc


class PipelinedTrainer(Trainer):
    def __init__(self, model, *args, microbatches, **kwargs):
        super().__init__(model, *args, **kwargs)
        self.pipeline = aiorpc.nn.Pipeline(model, microbatches=microbatches)

    def training_step(self, model, inputs, num_items_in_batch=None):
        model.train()
        with self.accelerator.autocast():  # The count is that of all batches up to the optimizer's step.
            return self.pipeline.forward_backward(**inputs, num_items_in_batch=num_items_in_batch).wait()


def train(workers, name, rows, folder):
    model = aiorpc.nn.from_pretrained(AutoModelForCausalLM, name, workers).wait()
    options = {"max_steps": 4, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 4}
    arguments = TrainingArguments(folder, report_to="none", use_cpu=True, **options)
    dataset = [{"input_ids": row, "labels": row} for row in rows]
    return PipelinedTrainer(model, arguments, train_dataset=dataset, microbatches=4).train().training_loss


if __name__ == "__main__":
    with aiorpc.spawn(2) as workers:
        print(train(workers, "distilbert/distilgpt2", torch.arange(2048).reshape(32, 64), sys.argv[1]))
