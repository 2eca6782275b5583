"""Lowers a tape by way of Inductor. It is an adapter throughout, and uses Inductor's private names directly."""
