"""The sample record, its validation and its files. Needs only numpy."""
