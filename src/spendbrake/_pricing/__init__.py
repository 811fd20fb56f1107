"""What a call may cost and what it did cost, whichever API it went to."""

from spendbrake._pricing.book import PriceBook, checked_prices
from spendbrake._pricing.longest_replies import longest_reply
from spendbrake._pricing.price import Price
from spendbrake._pricing.records import STANDARD, Cost, Listing, Quote, Request, Terms, Usage

__all__ = [
    "STANDARD",
    "Cost",
    "Listing",
    "Price",
    "PriceBook",
    "Quote",
    "Request",
    "Terms",
    "Usage",
    "checked_prices",
    "longest_reply",
]
