"""What every layer needs: errors, diagnostics, files and child processes."""
