"""A host that begins no work which would outlast the search's time."""

from collections.abc import Callable, Mapping
from typing import Any

from leanlstm.calls.call import Call
from leanlstm.core import Part, maps_of
from leanlstm.search.clock import Clock
from leanlstm.search.hosts.protocol import Host


class HostWithDeadline:
    """Each method that can take long raises `OutOfTimeError` if it is not expected to end in time."""

    def __init__(self, host: Host, clock: Clock) -> None:
        self._host, self._clock = host, clock

    def __getattr__(self, name: str) -> Any:
        return getattr(self._host, name)

    def use(self, parts: Mapping[str, Part]) -> None:
        if work := weights_of(self._host.unprepared(parts)):
            with self._clock.step("packing", work):
                self._host.use(parts)
        else:
            self._host.use(parts)

    def use_as_result(self, parts: Mapping[str, Part]) -> None:
        self.use(parts)
        self._host.use_as_result(parts)

    def first_call(self, sample: Any) -> dict[str, list[Call]]:
        """It is always made. It may load and warm up much, so later calls are not expected to take as long."""
        with self._clock.timing("first call"):
            return self._host.first_call(sample)

    def output(self, sample: Any) -> Any:
        with self._clock.step("call", guess=self._clock.longest("first call")):
            return self._host.output(sample)

    def capture(self, sample: Any) -> dict[str, list[Call]]:
        with self._clock.step("call", guess=self._clock.longest("first call")):
            return self._host.capture(sample)

    def evaluate(self, function: Callable[[Any], Any]) -> Any:
        with self._clock.step("score"):
            return self._host.evaluate(function)


def weights_of(parts: Mapping[str, Part]) -> int:
    """As dense matrices, which is how a host holds them."""
    return sum(each.inputs * each.outputs for part in parts.values() for each in maps_of(part).values())


def seconds_to_pack(clock: Clock, parts: Mapping[str, Part]) -> float:
    return clock.expected("packing", weights_of(parts))
