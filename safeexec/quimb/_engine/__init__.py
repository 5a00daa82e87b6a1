"""Turns a traced sum of losses into a few small XLA programs.

`nodes` reads the trace, `partition` shares its terms out, `schedule` groups their operations into batches and
tapes, `emit` writes a program for a schedule, `executables` compiles it once, and `running` calls it.
"""
