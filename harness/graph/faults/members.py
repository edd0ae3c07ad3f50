"""The counters of each member of a group that a fault acts on."""

from twinrig.loop.block import block
from twinrig.loop.jit.structs import Record
from twinrig.loop.layout import Clock


class Tally(Record):
    eligible: float
    applied: float


class MemberCounters(Tally):
    bound_s: float
    group_bound_s: float
    credited_eligible: float  # the part of the group's counters that its members already have
    credited_applied: float


@block
def credit_member(group: Tally, member: MemberCounters, _p: Record, _s: Record, _c: Clock) -> None:
    """Credit a member with what the group's counters have gained. This follows the fault's step for that member.

    The members share the counters, because the fault's level is measured over all of them.
    """
    member.eligible += group.eligible - member.credited_eligible
    member.applied += group.applied - member.credited_applied
    member.credited_eligible, member.credited_applied = group.eligible, group.applied
    member.group_bound_s = max(member.group_bound_s, member.bound_s)
