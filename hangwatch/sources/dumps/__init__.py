"""Reads the dumps of PyTorch's Flight Recorder, which list each rank's latest calls."""
