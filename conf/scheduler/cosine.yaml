_target_: deepkoop.training.schedules.build_cosine_schedule
warmup_steps: 100
