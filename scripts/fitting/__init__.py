"""The fit of the shipped profiles, and the studies that check it."""
