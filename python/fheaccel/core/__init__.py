"""Parameters and security, key material, files and errors."""
