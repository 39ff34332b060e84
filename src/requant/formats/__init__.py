"""Files in and out: models and samples."""
