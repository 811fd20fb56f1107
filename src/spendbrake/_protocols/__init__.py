"""The providers' wire formats: which requests are paid for, how a reply is limited, and how its usage is read.

Nothing here knows an HTTP client or LangChain. `routes.py` lists every route, and names the file that speaks for it.
"""

from spendbrake._protocols.base import PaidRequest, ReceivedReply, WireReply
from spendbrake._protocols.priced_urls import priced_request
from spendbrake._protocols.routes import describe, job_in, may_be_paid
from spendbrake._protocols.values import Form

__all__ = ["Form", "PaidRequest", "ReceivedReply", "WireReply", "describe", "job_in", "may_be_paid", "priced_request"]
