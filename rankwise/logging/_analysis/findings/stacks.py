"""Each training stack's own setting for a remedy."""

from rankwise.logging._analysis.ledger.ledger import Ledger

# For each remedy: in plain PyTorch, and then in the stacks that have a setting of their own.
_SETTINGS = {
    "save less": {
        "": "Save less often, or with torch.distributed.checkpoint.async_save",
        "Trainer": "Raise save_steps, or set save_only_model=True",
        "Lightning": "Raise ModelCheckpoint's every_n_train_steps, or pass plugins=[AsyncCheckpointIO()]",
        "Accelerate": "Call accelerator.save_state less often",
        "DeepSpeed": "Call engine.save_checkpoint less often",
    },
    "share evaluation": {
        "": "Evaluate on every rank, each with its part from a DistributedSampler",
        "Trainer": "Pass the data as eval_dataset, or call trainer.evaluate on every rank",
        "Lightning": "Move it to validation_step, with val_dataloaders",
        "Accelerate": "Pass its loader through accelerator.prepare, and use gather_for_metrics",
    },
    "workers": {"": "num_workers", "Trainer": "dataloader_num_workers"},
    "keep workers": {
        "": "Pass persistent_workers=True to the DataLoader",
        "Trainer": "Set dataloader_persistent_workers=True",
    },
    "fixed shapes": {
        "": "Pad to a few lengths, or pass dynamic=True",
        "Trainer": "Set pad_to_multiple_of in the data collator, or compile with dynamic=True",
        "Accelerate": "Pad to a few lengths, or pass TorchDynamoPlugin(dynamic=True)",
    },
    "no anomaly detection": {
        "": "Remove torch.autograd.set_detect_anomaly(True) or detect_anomaly()",
        "Lightning": "Pass detect_anomaly=False to the Trainer, and remove any set_detect_anomaly(True)",
    },
    "reduce once": {
        "": "Run all but a step's last forward and backward pass under model.no_sync()",
        "Trainer": "Accumulate with gradient_accumulation_steps, and leave sync_each_batch off",
        "Lightning": "Use accumulate_grad_batches, or self.trainer.strategy.block_backward_sync()",
        "Fabric": "Run all but a step's last micro-batch under fabric.no_backward_sync(model)",
        "Accelerate": "Run each micro-batch under accelerator.accumulate(model)",
        "DeepSpeed": "Set gradient_accumulation_steps in the config",
    },
    "one call": {
        "": "Put the values into one tensor, and make one call",
        "Lightning": "Log without sync_dist=True, or with on_step=False and on_epoch=True",
        "Accelerate": "Stack the values, and call accelerator.gather or accelerator.reduce once",
    },
    "even batches": {
        "": "Give each rank the same work in a step: pack the sequences, or batch them by length",
        "Trainer": 'Pack the sequences, or set train_sampling_strategy="group_by_length"',
    },
    "fused optimizer": {
        "": "Pass fused=True to it",
        "Trainer": 'Set optim="adamw_torch_fused"',
        "DeepSpeed": "Name the optimizer in the config, without torch_adam",
    },
}


def setting(ledger: Ledger, remedy: str) -> str:
    choices = _SETTINGS[remedy]
    return choices.get(str(ledger.facts(0).get("stack")), choices[""])
