"""What each value of a program can be, and how it comes to be that. Imports point down this list.

interpreter  runs a program on ranges, and leaves a graph of steps
queries      what rules ask of that graph
operations   the table of transfer functions, and their spellings
values       ranges, evidence, steps, scopes and the state that holds them
"""
