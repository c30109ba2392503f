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
        "": "Give each rank the same work in a step: pack the sequences, or batch them by length with "
        "rankwise.analyzer.LengthBucketSampler",
        "Trainer": 'Pack the sequences, set train_sampling_strategy="group_by_length", or give the loader a '
        "rankwise.analyzer.LengthBucketSampler",
    },
    "no sync": {
        "": "Keep the values on the device, and read them together once in many steps",
        "Trainer": "Keep the values on the device, raise logging_steps, and set logging_nan_inf_filter=False",
        "Lightning": "Pass tensors to self.log, and let the progress bar refresh less often",
    },
    "pinned copies": {
        "": "Copy through pinned memory (the DataLoader's pin_memory=True) with non_blocking=True",
        "Trainer": 'Set dataloader_pin_memory=True and accelerator_config={"non_blocking": True}',
        "Accelerate": "Use pin_memory=True and DataLoaderConfiguration(non_blocking=True)",
    },
    "keep cache": {
        "": "Remove that call: the allocator empties its cache itself when memory is short",
        "Trainer": "Remove that call, and leave torch_empty_cache_steps unset",
    },
    "fewer launches": {
        "": 'Use larger batches, torch.compile(mode="reduce-overhead"), or a captured graph of the step',
        "Trainer": 'Use larger batches, or set torch_compile_mode="reduce-overhead"',
    },
    "mixed precision": {
        "": 'Use torch.autocast with bfloat16, or torch.set_float32_matmul_precision("high")',
        "Trainer": "Set bf16=True, or tf32=True",
        "Lightning": 'Pass precision="bf16-mixed", or call torch.set_float32_matmul_precision("high")',
        "Fabric": 'Pass precision="bf16-mixed", or call torch.set_float32_matmul_precision("high")',
        "Accelerate": 'Pass mixed_precision="bf16", or call torch.set_float32_matmul_precision("high")',
        "DeepSpeed": 'Enable bf16 in the config, or call torch.set_float32_matmul_precision("high")',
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
