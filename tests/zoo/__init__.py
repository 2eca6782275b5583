"""Exports public models unedited, and compares each with eager at other sizes."""
