"""Update a profile with further runs. What its own fit left uncertain is the prior.

The runs' errors are shared among a factor for their measurer, which then applies to everything,
and one each for their GPU generation, their family of models and their set-up.
"""

from collections.abc import Hashable

import numpy as np
import pandas as pd

from sweep.calibration.least_squares import Posterior, Problem
from sweep.calibration.logs import PLACES, as_constants, loading_of, log_constants, multiplied
from sweep.calibration.measured.measurements import as_run
from sweep.calibration.residuals import Residuals
from sweep.engines.fitted import Evidence, OwnSetup, Setup, as_root, covariance_of, independent
from sweep.engines.profile import Profile, shipped_profile
from sweep.evidence.kinds import with_runs
from sweep.grids.columns import Columns

MEASURER = "measurer"
OWN_SPREADS = {"memory_efficiency": 0.1}
"""Published runs hardly differ in this, but a user's GPU may be capped in power or in clock."""


class Update:
    """Runs of one engine, ready to be fitted in whole or in part."""

    def __init__(self, frame: pd.DataFrame, columns: Columns) -> None:
        (self._name,), defined = columns.names("engine"), columns.definitions
        self.frame, self._columns, self._start = frame, columns, defined.engines[self._name]
        self._evidence = evidence = _evidence_of(self._start)

        names = (np.broadcast_to(columns[name], len(frame)) for name in ("gpu", "model"))
        of_runs = [defined.setup(gpu, model) for gpu, model in zip(*names, strict=True)]
        self._numbers = pd.factorize(pd.Series([(s.gpu_name, s.model) for s in of_runs]))[0]
        self._setups = [of_runs[first] for first in np.unique(self._numbers, return_index=True)[1]]

        covariances: dict[Hashable, np.ndarray] = {MEASURER: independent(evidence.spreads.measurer)}
        for setup in self._setups:
            covariances[_generation(setup)] = evidence.of_gpu(setup.gpu)
            covariances[_family(setup)] = evidence.of_family(setup.family)
        start = np.array([log_constants(self._start.constants_for(s)) for s in self._setups])
        # A set-up that was calibrated before has all that is still uncertain in its own factor.
        earlier = [self._start.own(setup) for setup in self._setups]
        shared = [(MEASURER, _generation(setup), _family(setup)) for setup in self._setups]
        fresh = independent(evidence.spreads.setup | OWN_SPREADS)
        self._problem = Problem(
            Residuals(frame, as_run(columns)),
            start[self._numbers],
            self._numbers,
            factors_of=[() if own else names for own, names in zip(earlier, shared, strict=True)],
            loadings={name: loading_of(covariance) for name, covariance in covariances.items()},
            own_loadings=np.array(
                [loading_of(covariance_of(own.covariance) if own else fresh) for own in earlier]
            ),
        )

    def columns_after(self, rows: np.ndarray) -> Columns:
        """The runs' points, under the profile that is updated with some of them."""
        return self._columns.with_engines({self._name: self.profile(rows)})

    def profile(self, rows: np.ndarray) -> Profile:
        """The profile, updated with some of the runs. Its bars change on their set-ups alone."""
        start = self._start
        if not rows.any():
            return start
        found = self._problem.fit(rows.astype(float))
        seen = {number: self._setups[number] for number in np.unique(self._numbers[rows])}

        everywhere, generations, families = found.logs([MEASURER]), {}, {}
        for setup in {_generation(setup): setup for setup in seen.values()}.values():
            logs = found.logs([_generation(setup)])
            if setup.gpu.generation:
                generations[setup.gpu.generation] = multiplied(start.factors_on(setup.gpu), logs)
            else:  # A profile has no other place for what its GPU showed.
                everywhere += logs
        for setup in seen.values():
            known = start.families.get(setup.family, {})
            families[setup.family] = multiplied(known, found.logs([_family(setup)]))
        own = [self._own_setup(found, n, int(rows[self._numbers == n].sum())) for n in seen]
        replaced = [start.own(setup) for setup in seen.values()]

        moved = as_constants(log_constants(start.constants) + everywhere)
        runs = with_runs(self._evidence.runs, as_run(self._columns).listing(np.flatnonzero(rows)))
        changed = {
            "constants": {n: value and moved.get(n, value) for n, value in start.constants.items()},
            "generations": start.generations | generations,
            "families": start.families | families,
            "setups": [setup for setup in start.setups if setup not in replaced] + own,
            "evidence": self._evidence.model_copy(update={"runs": runs}),
            "fitted_rows": int(rows.sum()),
            "error_bars": {},
            "blocks": [],
        }
        return start.model_copy(update=changed)

    def _own_setup(self, found: Posterior, number: int, runs: int) -> OwnSetup:
        setup = self._setups[number]
        earlier = self._start.own(setup)
        return OwnSetup(
            gpu=setup.gpu_name,
            model=setup.model,
            runs=runs + (earlier.runs if earlier else 0),
            factors=multiplied(earlier.factors if earlier else {}, found.own_logs(number)),
            covariance=as_root(found.covariance_at(number)[np.ix_(PLACES, PLACES)]),
        )


def _evidence_of(profile: Profile) -> Evidence:
    """A profile that has none is taken to be as uncertain as vLLM's, with nothing measured."""
    shipped = shipped_profile("vllm").evidence
    assert shipped
    return profile.basis or shipped.model_copy(update={"runs": {}})


def _generation(setup: Setup) -> Hashable:
    return "generation", setup.gpu.generation


def _family(setup: Setup) -> Hashable:
    return "family", setup.family
