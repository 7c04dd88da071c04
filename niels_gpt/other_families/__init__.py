"""Models of the families that `runtime/model.py` does not compute. Transformers computes them, behind our interface."""
