"""Drives the router over links to the engines, and records their traffic. It knows no text."""
