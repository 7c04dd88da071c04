"""What runs a model. Export copies this package into bundles: relative imports and Python 3.10 only."""
