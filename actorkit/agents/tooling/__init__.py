"""The tools that a model may call, and how they are described to the model."""
