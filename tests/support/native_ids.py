from rollhouse.ids import NATIVE_ENVS

SINGLE_AGENT_IDS = [name for name, native in NATIVE_ENVS.items() if not native.batched.startswith("teams.")]
ONE_ID_PER_CLASS = list({NATIVE_ENVS[name].batched: name for name in SINGLE_AGENT_IDS}.values())
