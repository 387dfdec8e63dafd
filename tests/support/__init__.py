"""Models and helpers that the tests of one subject share between folders."""
