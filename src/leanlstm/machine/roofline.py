"""The time that a machine's rates allow for a network, against which a measured time is a share of the limit."""

from leanlstm.core import Network, maps_of
from leanlstm.machine.description import Machine


def roofline_seconds(machine: Machine, network: Network, steps: int, batch: int) -> float:
    """A factor takes the longer of its arithmetic and its reading; a cell, the longer of its factors and activations.

    All weights are read once a call, from wherever the whole network fits. Those inside the recurrence are read again
    at every later step, from wherever that one cell's fit. Fixed costs per step and per call count as nothing.
    """
    total = sum(linear_map.nbytes for linear_map in maps_of(network).values())
    first_pass = machine.seconds_to_read(total) / total
    seconds = 0.0
    for _, cell in network.cells():
        looped = sum(linear_map.nbytes for role, linear_map in cell.maps().items() if role != "input")
        later_passes = max(steps - 1, 0) * machine.seconds_to_read(looped) / looped
        products = 0.0
        for role, linear_map in cell.maps().items():
            per_byte = first_pass if role == "input" else first_pass + later_passes
            for factor in linear_map.factors:
                arithmetic = steps * batch * factor.multiply_adds / machine.rate_of(factor.precision)
                products += max(arithmetic, factor.nbytes * per_byte)
        seconds += max(products, steps * batch * cell.hidden * machine.seconds_per_unit_step)
    return seconds
