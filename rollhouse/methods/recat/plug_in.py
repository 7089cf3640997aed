"""ReCAT as the compact policy's text encoder."""

from dataclasses import asdict, dataclass

from rollhouse.agents.policies.actor_critic import ActorCritic
from rollhouse.agents.policies.compact import TextEncoderSettings
from rollhouse.engine.config import setting
from rollhouse.errors import InputError
from rollhouse.methods.recat.encoder import TREE_FIELDS, TreeEncoder, TreeSettings


@dataclass(kw_only=True)
class RecatTextSettings(TreeSettings, TextEncoderSettings):
    """`--text-encoder recat`."""

    exclusive = ("text_init",)
    unsupported = ("language_model",)

    text_init: str = setting("", "A run of `rollhouse fit recat` whose encoder to start from.")

    def build(self) -> TreeEncoder:
        return TreeEncoder(asdict(self))

    def warm_start(self, policy: ActorCritic) -> None:
        if not self.text_init:
            return
        source = TreeEncoder.load(self.text_init)
        own = next(module for module in policy.modules() if isinstance(module, TreeEncoder))
        try:
            own.load_state_dict(source.state_dict())
        except RuntimeError:
            raise InputError(
                f"the encoder of {self.text_init} has other sizes; match its {', '.join(TREE_FIELDS)}"
            ) from None
