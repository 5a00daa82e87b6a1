"""Worker processes of safeexec's own."""
