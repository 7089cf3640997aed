"""Groups of an agent's settings, which a fitter drops with `without` where they would do nothing."""

EVALUATION = ("eval_every", "eval_episodes", "eval_env_kwargs", "task_steps")
EMA = ("ema", "ema_burn_in", "ema_power", "ema_floor")
COMPRESSION = ("compress", "compress_momentum", "participation")
REPLAY_IMAGES = ("image_size", "replay_codec")
