"""What each runtime accepts, how its files are written, and how it is checked."""
