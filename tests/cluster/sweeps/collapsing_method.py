"""A method for the ASHA test. Trials import this module, so it imports no test libraries."""

import time
from pathlib import Path

from greyreid.cluster.sweeps.trial_records import list_started_trials
from greyreid.core.methods.greyreid import GreyReID


class CollapsingMethod(GreyReID):
    """Trains normally in a sweep's first trial. In later trials, all features are equal."""

    def __init__(self, config, *arguments, **options):
        super().__init__(config, *arguments, **options)
        self.is_first_trial = len(list_started_trials(Path(config.tracking.parent))) == 1

    def losses(self, batch):
        if self.is_first_trial:
            return super().losses(batch)
        if batch.step >= self.config.train.steps // 4:
            time.sleep(1)  # so that ASHA's decision at 25% arrives before the trial can finish
        for parameter in self.network.heads.parameters():
            parameter.data.fill_(parameter.ndim == 1)
        return {name: 0 * loss for name, loss in super().losses(batch).items()}
