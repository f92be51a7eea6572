"""jobctl-training.json: what a saved model's own files do not say of how it was trained."""

from dataclasses import dataclass, field

from jobctl.core.data import layouts
from jobctl.core.store.files import Json

FILE = "jobctl-training.json"


@dataclass(frozen=True)
class TrainedWith:
    """The settings that a saved model must be used with."""

    layout: str | None = None  # of its prompts; None if its data had none
    system_prompt: str | None = None
    max_length: int | None = None  # of an encoder's input
    generation: Json = field(default_factory=dict)  # arguments of `generate`
    # An adapter's folder has no config of the model, which would hold these.
    labels: list[str] | None = None
    end_token_ids: list[int] = field(default_factory=list)
    config: Json = field(default_factory=dict)

    def prompt_options(self, *, has_chat_template: bool) -> Json:
        """The keys of `data` that give the model new prompts as it knows them."""
        layout = self.layout
        if not layout and has_chat_template:
            layout = layouts.CHAT
        return {"layout": layout, "system_prompt": self.system_prompt}
