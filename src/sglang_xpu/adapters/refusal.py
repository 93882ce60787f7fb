"""Why an adapter is not served."""

MERGE = "Merge it into the base model with peft's merge_and_unload() and serve the result."
OTHER_MODEL = "Was it trained on another base model?"


class Refusal(ValueError):
    """The message names the cause and the way out."""


def malformed(field: str, value: object, expected: str) -> Refusal:
    return Refusal(f"{field} is {value!r:.80}, but must be {expected}. Correct the adapter's configuration.")
