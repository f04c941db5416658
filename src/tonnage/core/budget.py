"""The budgets that bound what requests hold. Nothing is allocated here: a lease is permission to allocate."""

import threading
from typing import Self

from tonnage.core.errors import InputError, OverloadedError
from tonnage.core.sizes import format_bytes


class Budget:
    """A bounded count, such as of queued sequences, that requests lease from. Safe to use from any thread."""

    def __init__(self, capacity: int, unit: str, remedy: str) -> None:
        self.capacity = capacity
        self.used = 0
        self._unit = unit
        self._remedy = remedy
        self._lock = threading.RLock()  # a finalizer may return a lease in the middle of another call

    def lease(self, amount: int, param: str | None = None) -> "Lease":
        """Raises OverloadedError if there is no room now, and InputError, naming `param`, if there never will be."""
        lease = Lease(self)
        lease.resize(amount, param)
        return lease

    def require_possible(self, amount: int, param: str | None) -> None:
        if amount > self.capacity:
            raise InputError(
                f"{f'{param} is too large: the' if param else 'the'} request needs {self._show(amount)} {self._unit}, "
                f"and the limit is {self._show(self.capacity)}; {self._remedy}",
                param,
            )

    def _resize(self, lease: "Lease", amount: int) -> None:
        with self._lock:
            if amount > lease.amount and self.used + amount - lease.amount > self.capacity:
                raise OverloadedError(
                    f"the queue is full: {self._show(self.used)} of {self._show(self.capacity)} {self._unit} "
                    "are in use; try again shortly"
                )
            self.used += amount - lease.amount
            lease.amount = amount

    def _show(self, amount: int) -> str:
        return f"{amount:,}"


class Reserve(Budget):
    """A budget of bytes, drawn on the plan's `host.reserve_bytes`."""

    def __init__(self, capacity_bytes: int) -> None:
        super().__init__(capacity_bytes, "of request memory", "ask for less at a time")

    @property
    def capacity_bytes(self) -> int:
        return self.capacity

    @property
    def used_bytes(self) -> int:
        return self.used

    def set_aside(self, amount: int) -> None:
        """Give up capacity for good. Fails as `lease` does."""
        with self._lock, self.lease(amount):
            self.capacity -= amount

    def _show(self, amount: int) -> str:
        return format_bytes(amount)


class Lease:
    """Part of a budget, held until `release()` or the end of a `with` block."""

    __slots__ = ("amount", "budget")

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.amount = 0

    def resize(self, amount: int, param: str | None = None) -> None:
        """Fails as `Budget.lease` does, and then keeps what it had. Shrinking never fails."""
        self.budget.require_possible(amount, param)
        self.budget._resize(self, amount)

    def release(self) -> None:
        self.budget._resize(self, 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
