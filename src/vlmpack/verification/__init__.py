"""Check on the user's own model that packed samples give what they give alone."""

from vlmpack.verification.result import FailedCheck, Fault, Verification
from vlmpack.verification.run import verify

__all__ = ["FailedCheck", "Fault", "Verification", "verify"]
