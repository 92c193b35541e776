"""Names an engine's weights as they are updated in place."""

import logging
import secrets
from urllib.parse import quote

from kvtransfer.model.fingerprint import Fingerprint

log = logging.getLogger(__name__)


class WeightsVersion:
    """The fingerprint of the weights that an instance holds now. Pure, but for its log."""

    def __init__(self, model: str) -> None:
        self.model, self.is_named = model, True
        self._last_name, self._updated = Fingerprint.parse(model).revision, False

    def update(self) -> None:
        """Note a change. Weights that have changed and have no name yet equal no others."""
        self._updated = True
        if self.is_named:
            log.warning(
                "the weights are changing, so no KV will be transferred or stored until they have "
                "a name; give a weight_version to /finish_weight_update or /update_weight_version"
            )
            self._become(f"unnamed-{secrets.token_hex(8)}", is_named=False)

    def name(self, version: str) -> None:
        """Take the operator's name for the weights, unless it named them before they changed."""
        name, updated, self._updated = quote(version, safe="/:= "), self._updated, False
        if updated and name == self._last_name:
            log.warning(
                "weight_version %r named the weights before this update, so it is not taken; give "
                "a new one, or give it once more if they are the same weights",
                name,
            )
        else:
            log.info("the weights are now named %r", name)
            self._last_name = name
            self._become(name, is_named=True)

    def _become(self, revision: str, is_named: bool) -> None:
        self.model = str(Fingerprint.parse(self.model)._replace(revision=revision))
        self.is_named = is_named
