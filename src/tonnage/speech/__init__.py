"""Speech recognition: audio files to windows of samples, and windows to text."""
