"""The Java scenarios and the recorder of the bugs in captures/bugs."""
