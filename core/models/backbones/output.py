"""The result of a backbone's forward pass."""

from typing import NamedTuple

from torch import Tensor


class BackboneOutput(NamedTuple):
    """A backbone's spatial features and its class token, separately.

    It is a tuple because tracing and ZeRO stage 3 must find the tensors in a module's output.

    Attributes:
        feature_map: [N, C, h, w]. For a transformer, the patch tokens arranged on their grid.
        class_token: [N, C] if `model.class_token` is true, and otherwise None.
    """

    feature_map: Tensor
    class_token: Tensor | None = None

    def merge_tokens(self) -> Tensor:
        """Return the feature map [N, C, h, w], with any class token added at every position."""
        if self.class_token is None:
            return self.feature_map
        return self.feature_map + self.class_token[:, :, None, None]

    def split_batch(self, count: int) -> list["BackboneOutput"]:
        """Split the batch dimension into `count` equal, consecutive parts."""
        maps = self.feature_map.unflatten(0, (count, -1))
        if self.class_token is None:
            return [BackboneOutput(feature_map) for feature_map in maps]
        tokens = self.class_token.unflatten(0, (count, -1))
        return [BackboneOutput(*pair) for pair in zip(maps, tokens, strict=True)]
