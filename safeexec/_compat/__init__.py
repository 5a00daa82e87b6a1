"""The private names of other libraries, one module for each. None of them imports its library eagerly."""
