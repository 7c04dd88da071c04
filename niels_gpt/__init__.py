"""Train a small chat model on your own text. The commands are the public interface; the modules are internal."""

__version__ = "0.1.0"
