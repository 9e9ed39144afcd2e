"""What every part of opshim builds on. Imports no torch."""
