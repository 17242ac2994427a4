"""Stresses devices with the RevBlock round trip, and demands the same bits from every repeat."""
