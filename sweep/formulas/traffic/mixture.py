"""Requests of which some find their context in the prefix cache (warm), and the others do not."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from sweep.formulas.arithmetic import TINY, blend, larger, over, smaller
from sweep.formulas.traffic.lengths import WEIGHTS, Bins, mean
from sweep.formulas.traffic.quantiles import ENDS
from sweep.formulas.traffic.request import Reach, Request

_ABOVE = (1 - np.array(ENDS)).astype(np.float32)


class Mixture(NamedTuple):
    """The same requests if all were warm, and if all were cold."""

    warm: Request
    cold: Request
    input_cv: Array

    def with_share(self, warm_share: Array) -> Request:
        """Their work, if this share of them is warm."""
        warm, cold = self.warm, self.cold
        prompt = blend(warm_share, warm.prompt, cold.prompt)
        per_prompt = over(1.0, prompt)
        of_tokens = warm_share * warm.prompt * per_prompt

        def reaches(ones: tuple[Reach, ...], others: tuple[Reach, ...]) -> tuple[Reach, ...]:
            return tuple(_reach(of_tokens, *pair) for pair in zip(ones, others, strict=True))

        variety = warm.variety
        if variety and cold.variety:
            missed = (cold.prompt - warm.prompt) * _cold_by_bin(1 - warm_share, self.input_cv)
            variety = variety._replace(
                prompts=Bins(*(tokens + missed for tokens in variety.prompts)),
                doubled=reaches(variety.doubled, cold.variety.doubled),
            )
        return warm._replace(
            prompt=prompt,
            per_prompt=per_prompt,
            cached=blend(warm_share, warm.cached, cold.cached),
            squared_prompt=blend(warm_share, _squared(warm), _squared(cold)),
            reaches=reaches(warm.reaches, cold.reaches),
            variety=variety,
        )


def _squared(request: Request) -> Array:
    return mean(request.variety.prompts.middle**2) if request.variety else request.prompt**2


def _reach(share: Array, one: Reach, other: Reach) -> Reach:
    mixed = one._replace(prompt=blend(share, one.prompt, other.prompt))
    if one.indexed_prompt is None or other.indexed_prompt is None:
        return mixed
    return mixed._replace(indexed_prompt=blend(share, one.indexed_prompt, other.indexed_prompt))


def _cold_by_bin(cold_share: Array, input_cv: Array) -> Array:
    """The mean cold prompts in each request of a bin. The cold requests fill the highest bins.

    Their lengths are taken as a constant plus an exponential, so that the longest x of them have
    x (1 - cv ln x) of their tokens.
    """
    longest = smaller(_ABOVE / larger(cold_share, TINY), 1.0)
    tokens = smaller(longest * (1 - input_cv * jnp.log(larger(longest, TINY))), 1.0)
    return -jnp.diff(tokens) * cold_share / WEIGHTS
