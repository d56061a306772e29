"""Flight Recorder's dumps, as another source of a snapshot."""
