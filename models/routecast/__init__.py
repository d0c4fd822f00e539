"""Routecast: a mixture of futures along candidate routes, from which any number of modes is chosen."""
