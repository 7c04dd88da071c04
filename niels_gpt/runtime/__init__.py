"""The model and the code that runs it. Bundles get a copy, so it uses only relative imports and Python 3.10."""
