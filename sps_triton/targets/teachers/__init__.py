"""A live teacher: how it is loaded, where it is put, and its loss on a batch."""
