"""Tests that several suites import, so that each runs them on its own device."""
