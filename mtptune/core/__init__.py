"""What every package needs: errors, findings, and reading and writing users' files."""
