seed_everything: 0
trainer:
  max_epochs: 3
  log_every_n_steps: 10
  enable_checkpointing: false
  callbacks:
    - class_path: lightning_gradwatch.GradWatch
      init_args:
        blocks: BasicBlock
        log_stats: [grad_l2, weight_update_ratio]
        on_nonfinite: skip
        spike_threshold: 10
