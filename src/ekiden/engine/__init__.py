"""The process around one core: its event loop, executor and model runner."""
