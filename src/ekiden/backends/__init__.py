"""The operations that models are written in, and the devices that carry them out."""
